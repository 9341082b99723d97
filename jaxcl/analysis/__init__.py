"""Finds the drifts in a stream, and says of what kind each is."""
