"""Runs every chunk, from one thread for each core or accelerator."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

import jax

from jaxcl.control import uncompiled
from jaxcl.engine import devices
from jaxcl.engine.chunk import Trace, run_chunk
from jaxcl.engine.groups import Group, Run

Kept = TypeVar("Kept")

# JAX keeps the value of a `with` block per thread, and the caller's must hold in the workers.
INHERITED_SETTINGS = ("default_matmul_precision", "debug_nans", "enable_x64")


def run_groups(
    groups: Sequence[Group], keep: Callable[[Trace], Kept], advance: Callable[[float], None]
) -> dict[Run, Kept]:
    """What `keep` makes of each run's trace."""
    threads = devices.workers()
    free: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in threads:
        free.put(device)
    settings = {name: getattr(jax.config, f"jax_{name}") for name in INHERITED_SETTINGS}
    stopping, placing = threading.Event(), threading.Lock()
    placed: dict[tuple[int, jax.Device], jax.Array] = {}

    def once_on(device: jax.Device, array: Any) -> jax.Array:
        with placing:
            if (id(array), device) not in placed:
                placed[id(array), device] = jax.device_put(array, device)
            return placed[id(array), device]

    def report(share: float) -> None:
        if stopping.is_set():
            raise CancelledError
        advance(share)

    def work(group: Group, runs: list[Run], width: int) -> dict[Run, Kept]:
        with contextlib.ExitStack() as stack:
            device = free.get()
            stack.callback(free.put, device)
            for name, value in settings.items():
                stack.enter_context(getattr(jax, name)(value))
            source = jax.tree.map(lambda array: once_on(device, array), group.source)
            return dict(
                zip(runs, map(keep, run_chunk(group, runs, width, source, device, report)), strict=True)
            )

    if uncompiled():
        # One run at a time, in this thread, where a debugger can follow it.
        return {run: work(group, [run], 1)[run] for group in groups for run in group.runs}

    by_group = []
    for group in groups:
        width = devices.chunk_width(group, threads)
        by_group.append(
            [(group, group.runs[at : at + width], width) for at in range(0, len(group.runs), width)]
        )
    # Taking the groups in turn lets one thread compile while another trains.
    chunks = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_group)))

    kept: dict[Run, Kept] = {}
    with ThreadPoolExecutor(len(threads), "jaxcl") as pool:
        try:
            for future in as_completed([pool.submit(work, *chunk) for chunk in chunks]):
                kept |= future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
    return kept
