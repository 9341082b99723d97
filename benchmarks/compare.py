"""Times jaxcl beside tuned PyTorch and Avalanche on replay with three MLPs, and prints a Markdown table."""

import argparse
import dataclasses
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import joblib
import numpy as np
from sides.job import Job, Timing

import jaxcl

HERE = Path(__file__).parent
WORKLOADS = (([100, 100], 10), ([256, 256], 32), ([400, 400], 128))
TARGET_OVER_PEERS = 1.8
TARGET_OVER_AVALANCHE_AT_BATCH_10 = 15


def peer_python(on_gpu: bool) -> str:
    """The peers' own environment, made or completed on the way."""
    folder = HERE.parent / ".venv-peers"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python = str(folder / "bin" / "python")
    wanted = (HERE / "peers.txt").read_text().split()
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted[: 1 if on_gpu else None]], check=True)
    return python


def measure(python: str, side: str, job: Job) -> Timing:
    """Runs one side in a process of its own. `finished_at` becomes the time since that process began."""
    started = time.time()
    command = [python, str(HERE / "sides" / f"with_{side}.py"), json.dumps(dataclasses.asdict(job))]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{side} failed:\n{finished.stderr}")
    timing = Timing(**json.loads(finished.stdout.splitlines()[-1]))
    print(f"  {side} {describe(job)}: {timing.seconds_per_run:.4f} s per run", file=sys.stderr)
    return dataclasses.replace(timing, finished_at=timing.finished_at - started)


def torch_variants(job: Job) -> list[Job]:
    """A plain loop on each core; all seeds stacked; that compiled; and a compiled stack on each core."""
    stacked = [dataclasses.replace(job, stack=job.seeds, compiled=compiled) for compiled in (False, True)]
    if job.device != "cpu":
        return stacked
    per_core = dataclasses.replace(job, processes=min(joblib.cpu_count(), job.seeds))
    stacks = sorted({min(width, job.seeds // per_core.processes) for width in (2, 4, 8)})
    return [per_core, *stacked, *(dataclasses.replace(per_core, stack=n, compiled=True) for n in stacks)]


def describe(job: Job) -> str:
    parts = {"compiled": job.compiled, f"stacks of {job.stack}": job.stack > 1, "per core": job.processes > 1}
    return ", ".join(name for name, holds in parts.items() if holds)


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*map(dataclasses.astuple, timings), strict=True)))


def compare(job: Job, peers: str, repeats: int) -> dict[str, tuple[int, Timing]]:
    """Each side's seeds and timing. PyTorch's best form and jaxcl take turns, to meet the same noise."""
    forms = [(variant, measure(peers, "torch", variant)) for variant in torch_variants(job)]
    (best, _), *others = sorted(forms, key=lambda form: form[1].seconds_per_run)
    turns = [(measure(sys.executable, "jaxcl", job), measure(peers, "torch", best)) for _ in range(repeats)]
    ours, theirs = (median(list(side)) for side in zip(*turns, strict=True))
    sides = {"jaxcl": (job.seeds, ours), f"PyTorch ({describe(best)})": (job.seeds, theirs)}
    sides |= {f"PyTorch ({describe(variant)}), once": (job.seeds, timing) for variant, timing in others}
    if job.device == "cpu":
        sides["Avalanche"] = (2, measure(peers, "avalanche", dataclasses.replace(job, seeds=2)))
    return sides


def export(source: str, file: Path) -> None:
    dataset = jaxcl.Data(source=source).load()
    x, y, test = dataset.x, dataset.y, dataset.is_test
    np.savez(file, x_train=x[~test], y_train=y[~test], x_test=x[test], y_test=y[test])


def backend() -> str:
    """Asked in another process, so that this one holds no GPU memory."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion_mnist", help="a name or folder of 10-class uint8 images")
    parser.add_argument("--seeds", type=int, help="runs on each side: 16 on a CPU, 256 on a GPU")
    parser.add_argument("--repeats", type=int, default=3, help="timings whose median is reported")
    parser.add_argument("--peer-python", help="an interpreter that has the peers already")
    arguments = parser.parse_args()
    on_gpu = backend() == "gpu"
    peers, seeds = arguments.peer_python or peer_python(on_gpu), arguments.seeds or (256 if on_gpu else 16)

    rows, ratios, misses = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        export(arguments.data, data := Path(folder) / "data.npz")
        for hidden, batch in WORKLOADS:
            name = f"{'-'.join(map(str, hidden))}, {batch}"
            print(name, file=sys.stderr)
            sides = compare(
                Job(str(data), hidden, batch, seeds, "cuda" if on_gpu else "cpu"), peers, arguments.repeats
            )
            ratio = {
                side: t.seconds_per_run / sides["jaxcl"][1].seconds_per_run for side, (_, t) in sides.items()
            }
            rows += [
                f"| {name} | {side} | {t.seconds_per_run:.3g} | {ratio[side]:.2f} | {t.compile_seconds:.1f} "
                f"| {t.finished_at:.1f} ({count}) | {t.peak_bytes / 1e9:.2f} | {t.accuracy:.1%} |"
                for side, (count, t) in sides.items()
            ]
            ratios.append(min(value for side, value in ratio.items() if side != "jaxcl"))
            if ratios[-1] < TARGET_OVER_PEERS:
                misses.append(f"{name}: under {TARGET_OVER_PEERS}× the fastest peer")
            if batch == 10 and ratio.get("Avalanche", math.inf) < TARGET_OVER_AVALANCHE_AT_BATCH_10:
                misses.append(f"{name}: under {TARGET_OVER_AVALANCHE_AT_BATCH_10}× Avalanche")
    print("| MLP, batch | Side | s per run | × jaxcl | Compile s | Process s (runs) | Peak GB | Accuracy |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", *rows, sep="\n")
    print(f"\nGeometric mean over the fastest peer: {statistics.geometric_mean(ratios):.2f}×")
    if misses:
        sys.exit("Targets missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
