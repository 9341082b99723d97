"""jaxcl's side: a whole `jaxcl.run` call on a loaded dataset, with new seeds each time."""

import contextlib
import functools
import itertools
from typing import Any
from unittest import mock

import jax
from job import Job, Timing, now, peak_bytes, serve

import jaxcl

CALLS = itertools.count()


@functools.cache
def loaded(**settings: str) -> Any:
    return jaxcl.Data(**settings).load()


def timed(job: Job) -> Timing:
    dataset, first = loaded(**job.config["data"]), next(CALLS) * job.seeds
    start = now()
    runs = jaxcl.run(job.config, data=dataset, seeds=range(first, first + job.seeds), progress=False).runs
    seconds, counts = now() - start, runs[["flops", "state_bytes", "updates"]].mean()
    return Timing(seconds / len(runs), runs[job.score].mean(), peak_bytes=peak_bytes(), **counts)


def measure(job: Job) -> Timing:
    if not job.patches:
        return timed(job)
    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        for name, value in job.patches.items():
            stack.enter_context(mock.patch(name, value))
        timed(job)
        return timed(job)


if __name__ == "__main__":
    # Its names load on first use.
    _ = jaxcl.run
    serve(measure)
