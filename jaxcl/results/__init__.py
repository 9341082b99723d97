"""Metrics, the results of an experiment, and their files. Nothing here needs JAX to be started."""
