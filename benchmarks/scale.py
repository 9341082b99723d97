"""How a stored sweep scales from 1,000 to 10,000 small runs, and what its checkpoints cost."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from sides.job import peak_bytes

import jaxcl
from jaxcl.engine import devices
from jaxcl.sweeps.journals import OnDisk

SMALL = {
    "data": "digits",
    "scenarios": {"split": {"kind": "class_incremental"}},
    "methods": {"er": {"kind": "replay", "capacity": 50}},
    "model": {"hidden": [32]},
    "train": {"learning_rate": 0.1, "batch_size": 10},
}
# Runs of over a minute each, with 10 MB of state, so that the default interval is reached.
LONG = SMALL | {
    "data": "mnist",
    "methods": {"both": {"kind": ["replay", "ewc"]}},
    "model": {"hidden": [400, 400]},
    "train": {"optimizer": "adam", "learning_rate": 0.001, "batch_size": 128, "steps": 4000},
}


def sweep(runs: int, folder: Path) -> tuple[float, int]:
    """The seconds and peak bytes of a whole process."""
    start = time.perf_counter()
    finished = subprocess.run([sys.executable, __file__, str(runs), folder], capture_output=True, check=True)
    return time.perf_counter() - start, json.loads(finished.stdout)


def checkpoint_share(folder: Path) -> tuple[int, float]:
    """The number of saves, and their share of a thread's time. A difference of two runs would be noise."""
    seconds, save, threads = [], OnDisk.save, len(devices.workers())

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        save(*arguments)
        seconds.append(time.perf_counter() - start)

    start = time.perf_counter()
    with mock.patch.object(OnDisk, "save", timed):
        jaxcl.run(LONG, seeds=threads, out=folder, progress=False)
    if not seconds:
        sys.exit("The runs ended before their first checkpoint. Raise steps in LONG.")
    # Later saves come once an interval, however long the sweep.
    interval = min((time.perf_counter() - start) * threads / len(seconds), jaxcl.Storage().checkpoint_seconds)
    return len(seconds), sum(seconds) / len(seconds) / interval


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        (few, few_bytes), (many, many_bytes) = (sweep(runs, Path(name, str(runs))) for runs in (1000, 10_000))
        load = jaxcl.load
        start = time.perf_counter()
        loaded = len(load(Path(name, "10000")).runs)
        loading = time.perf_counter() - start
        saves, share = checkpoint_share(Path(name, "long"))
    rows = [
        (f"Time, {few:.1f} s to {many:.1f} s", many / few, 11, "×"),
        (
            f"Peak memory, {few_bytes / 1e9:.2f} GB to {many_bytes / 1e9:.2f} GB",
            many_bytes / few_bytes,
            1.5,
            "×",
        ),
        (f"Loading {loaded:,} runs", loading, 2, " s"),
        (f"A checkpoint's share of its interval, over {saves} saves", 100 * share, 3, "%"),
    ]
    print("| Measure | Result | At most |\n|---|--:|--:|")
    for measure, result, limit, unit in rows:
        print(f"| {measure} | {result:.2f}{unit} | {limit}{unit} |")
    if misses := [measure for measure, result, limit, _ in rows if result > limit]:
        sys.exit("Targets missed: " + "; ".join(misses))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        jaxcl.run(SMALL, seeds=int(sys.argv[1]), out=sys.argv[2], progress=False)
        print(peak_bytes())
    else:
        main()
