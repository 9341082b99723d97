"""Keeps compiled programs on disk for later processes, and not too many of them in this one."""

import contextlib
import gc
import hashlib
import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 2**30
BAD_ENTRY = r"Error \w+ persistent compilation cache entry for '(\w+)"
MAPS, MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")

log = logging.getLogger("jaxcl")


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """Turns JAX's persistent cache on for a while, unless the user has set it up or turned it off."""
    settings = jax.config.values
    is_ours = settings["jax_enable_compilation_cache"] and not settings["jax_compilation_cache_dir"]
    if not (folder := is_ours and _private_folder()):
        yield
        return
    wanted = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0}
    _configure(wanted)
    try:
        with _mending(folder):
            yield
    finally:
        _configure({name: settings[name] for name in wanted})


def make_room_for_programs(most: float = 0.5) -> None:
    """Drops JAX's programs once they take `most` of the memory maps that Linux allows a process.

    On a CPU each run's programs take about 700, so by default a hundred kinds of run would crash it.
    """
    if MAP_LIMIT.exists() and MAPS.read_bytes().count(b"\n") > most * int(MAP_LIMIT.read_text()):
        jax.clear_caches()
        gc.collect()


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def _private_folder() -> Path | None:
    """Its entries are machine code, so nobody else may write there, and each kind of CPU has its own."""
    top = platformdirs.user_cache_path("jaxcl") / "compiled"
    processor = repr((platform.machine(), np.show_config("dicts")["SIMD Extensions"]))
    folder = top / hashlib.sha256(processor.encode()).hexdigest()[:12]
    try:
        top.mkdir(0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and (top.stat().st_uid != os.getuid() or top.stat().st_mode & 0o077):
            log.warning(f"Compiled programs are not kept, because others can open {top}. Delete it.")
            return None
        folder.mkdir(exist_ok=True)
    except OSError:
        return None
    _drop_oldest(folder)
    return folder


def _drop_oldest(folder: Path) -> None:
    """JAX's own limit keeps a second file for each entry, and stops working if a kill leaves one out."""
    total = 0
    # Another process may be doing the same.
    with contextlib.suppress(OSError):
        for entry in sorted(folder.iterdir(), key=lambda entry: -entry.stat().st_mtime):
            if (total := total + entry.stat().st_size) > MOST_BYTES:
                entry.unlink()


@contextlib.contextmanager
def _mending(folder: Path) -> Iterator[None]:
    """A kill or a full disk can leave half an entry, of which JAX would warn for ever and never replace."""
    show = warnings.showwarning

    def mend_or_show(message: Any, *where: Any) -> None:
        if not (found := re.match(BAD_ENTRY, str(message))):
            return show(message, *where)
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{found[1]}-*"):
                entry.unlink(missing_ok=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", BAD_ENTRY)
        warnings.showwarning = mend_or_show  # type: ignore[assignment]
        yield
