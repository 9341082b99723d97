"""Times a training step of two CNNs in jaxcl and in tuned PyTorch on a CPU, and prints a Markdown table."""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
from compare import measure, median, peer_python
from sides.job import Job, Timing

import jaxcl

BATCH = 64
# The shape of an image, the channels of the convolutions, and the steps in a run.
WORKLOADS = (((28, 28, 1), [16, 32], 500), ((32, 32, 3), [32, 64, 64], 120))
# By default glibc hands PyTorch's activations back to the system at every step, which halves its speed.
KEEP_FREED_MEMORY = {"MALLOC_TOP_PAD_": "1000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}


def export(source: str, shape: tuple[int, int, int], steps: int, file: Path) -> None:
    """Enough images for one pass of `steps`, padded to the shape and repeated over its channels."""
    dataset = jaxcl.Data(source=source).load()
    train = np.random.default_rng(0).choice(np.flatnonzero(~dataset.is_test), steps * BATCH, replace=False)
    rows = np.concatenate([train, np.flatnonzero(dataset.is_test)[:1000]])
    grey, y = dataset.x[rows].reshape(len(rows), 28, 28, 1), dataset.y[rows]
    edge = (shape[0] - 28) // 2
    x = np.pad(grey, ((0, 0), (edge, edge), (edge, edge), (0, 0))).repeat(shape[2], -1)
    end = len(train)
    np.savez(file, x_train=x[:end], y_train=y[:end], x_test=x[end:], y_test=y[end:])


def compare(job: Job, peers: str, repeats: int) -> dict[str, Timing]:
    """The sides take turns, to meet the same noise."""

    def with_torch(compiled: bool) -> Timing:
        with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):
            return measure(peers, "torch_cnn", dataclasses.replace(job, compiled=compiled))

    turns = [
        (measure(sys.executable, "jaxcl_cnn", job), with_torch(False), with_torch(True))
        for _ in range(repeats)
    ]
    timings = (median(list(side)) for side in zip(*turns, strict=True))
    return dict(zip(("jaxcl", "PyTorch, eager", "PyTorch, compiled"), timings, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion_mnist", help="a name or folder of 28×28 uint8 images")
    parser.add_argument("--repeats", type=int, default=3, help="timings whose median is reported")
    parser.add_argument("--peer-python", help="an interpreter that has PyTorch already")
    arguments = parser.parse_args()
    peers, cores = arguments.peer_python or peer_python(on_gpu=False), joblib.cpu_count()
    os.environ["JAX_PLATFORMS"] = "cpu"

    rows, misses = [], []
    with tempfile.TemporaryDirectory() as folder:
        for shape, channels, steps in WORKLOADS:
            name = f"{'×'.join(map(str, shape))}, {'-'.join(map(str, channels))}"
            print(name, file=sys.stderr)
            export(arguments.data, shape, steps, data := Path(folder) / "data.npz")
            job = Job(str(data), channels, BATCH, 2 * cores, "cpu", tasks=1, processes=cores)
            sides = compare(job, peers, arguments.repeats)
            ours = sides["jaxcl"].seconds_per_run
            rows += [
                f"| {name} | {side} | {t.seconds_per_run / steps * 1e3:.2f} | {t.seconds_per_run / ours:.2f} "
                f"| {t.compile_seconds:.1f} | {t.accuracy:.1%} |"
                for side, t in sides.items()
            ]
            if min(t.seconds_per_run for t in sides.values()) < ours:
                misses.append(name)
    print("| CNN | Side | ms per step and run | × jaxcl | Compile s | Online accuracy |")
    print("|---|---|--:|--:|--:|--:|", *rows, sep="\n")
    print(f"\nBatch {BATCH}, {2 * cores} runs on {cores} cores.")
    if misses:
        sys.exit("Slower than PyTorch: " + "; ".join(misses))


if __name__ == "__main__":
    main()
