"""The least time that a run's arithmetic or memory traffic needs on this machine."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from job import Job, Timing, serve

from jaxcl.engine import devices


def best_seconds(work: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    """For one call, with a call in flight for each thread that jaxcl would use."""
    threads, work, times = len(devices.workers()), jax.jit(work), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(6):
            start = time.perf_counter()
            list(pool.map(lambda _: work(x).block_until_ready(), range(threads)))
            times.append((time.perf_counter() - start) / threads)
    return min(times)


@functools.cache
def matmul_peak() -> float:
    """FLOPs per second, at the best of several sizes."""

    def chain(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, 8, lambda _, y: y @ x, x)

    sizes = (512, 1024) if jax.default_backend() == "cpu" else (4096, 8192)
    return max(8 * 2 * n**3 / best_seconds(chain, jnp.full((n, n), 1 / n)) for n in sizes)


def update_seconds(size: int) -> float:
    """To read and write so many bytes in place, wherever a block of that size stays."""
    turns = max(2**29 // size, 8) if size > 2**15 else 2**14

    def scale(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, turns, lambda _, y: y * 0.999 + 0.001, x)

    return best_seconds(scale, jnp.ones(max(size // 4, 1))) / turns


def measure(job: Job) -> Timing:
    """A GPU needs all its lanes to be fast, and a CPU one."""
    counts, lanes = job.counts, 1 if job.device == "cpu" else len(job.settings)
    traffic = counts["updates"] * update_seconds(int(counts["state_bytes"]) * lanes) / lanes
    return Timing(max(counts["flops"] / matmul_peak(), traffic), 0, flops=matmul_peak())


if __name__ == "__main__":
    serve(measure)
