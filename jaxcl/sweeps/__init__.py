"""Carries a sweep through interruptions, growth, tuning and several hosts."""
