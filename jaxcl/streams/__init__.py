"""Streams: contexts and a schedule, made from a scenario and read on the device."""
