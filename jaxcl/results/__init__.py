"""Metrics, the results of an experiment, and their files."""
