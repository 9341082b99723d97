"""Runs meta.toml, and prints the cumulative and the early loss, with paired differences."""

import argparse
from pathlib import Path

import numpy as np

import jaxcl

FIRST_STEPS = 30


def pooled(x: np.ndarray) -> np.ndarray:
    """7×7 means, which make 400 meta-trainings a matter of minutes."""
    return x.reshape(len(x), 7, 4, 7, 4).mean((2, 4)).reshape(len(x), -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/meta"))
    results = jaxcl.run(Path(__file__).with_suffix(".toml"), out=parser.parse_args().out)
    early = results.curves[results.curves["step"] == FIRST_STEPS].set_index("run")
    results.runs["early_loss"] = early["online_loss"]
    print(results.table("cumulative_loss", "early_loss", "online_accuracy").markdown())
    for baseline in ("random_start", "pretrained"):
        print(results.compare("cumulative_loss", baseline).markdown())


if __name__ == "__main__":
    main()
