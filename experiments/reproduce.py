"""Reruns the published tables and prints our figures beside the papers', as Markdown."""

import argparse
import fnmatch
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import jaxcl
from jaxcl.config import read_config

PUBLISHED = Path(__file__).parent / "published"
WANTED_SHARE = 0.9


def is_reproduced(ours: np.ndarray, mean: float, standard_error: float) -> bool:
    """Within 1 point, or within twice the standard error of the difference. An unknown error counts as 0."""
    return bool(
        abs(ours.mean() - mean) <= max(1, 2 * np.hypot(stats.sem(ours), np.nan_to_num(standard_error)))
    )


def interval(mean: float, standard_error: float, runs: int) -> str:
    return f"{mean:.2f} ± {standard_error * stats.t.ppf(0.975, runs - 1):.2f}".removesuffix(" ± nan")


def runs_of(config: str, method: str, seeds: int, out: Path, *, stored: bool) -> pd.DataFrame:
    """Each method has a folder of its own, so that one can be rerun alone."""
    folder, tables = out / config / method, read_config(PUBLISHED / f"{config}.toml")
    print(f"{config}/{method}", file=sys.stderr)
    if stored:
        return jaxcl.load(folder).runs
    methods, storage = {method: tables["methods"][method]}, {"keep_models": False}
    return jaxcl.run(tables, methods=methods, seeds=seeds or None, storage=storage, out=folder).runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="*", help="a pattern for CONFIG/METHOD, such as '*split/si'"
    )
    parser.add_argument("--out", type=Path, default=Path("results/published"))
    parser.add_argument("--seeds", type=int, help="for every cell, in place of its own number")
    parser.add_argument("--stored", action="store_true", help="only read the results that are there")
    arguments = parser.parse_args()

    cells = pd.read_csv(PUBLISHED / "figures.csv")
    cells = cells[[fnmatch.fnmatch(name, arguments.only) for name in cells["config"] + "/" + cells["method"]]]
    cells["standard_error"] = cells["standard_error"].fillna(cells["deviation"] / cells["runs"] ** 0.5)
    runs = {
        (each.config, each.method): runs_of(
            each.config, each.method, arguments.seeds or each.seeds, arguments.out, stored=arguments.stored
        )
        for each in cells.fillna({"seeds": 0})
        .astype({"seeds": int})
        .drop_duplicates(["config", "method"])
        .itertuples()
    }
    print("| Config | Method | Published (runs) | jaxcl (runs) | Difference | Reproduced |")
    print("|---|---|--:|--:|--:|---|")
    hits = 0
    for cell in cells.itertuples():
        table = runs[cell.config, cell.method]
        ours = 100 * table.loc[table["status"] == "ok", cell.metric].to_numpy()
        hits += (hit := is_reproduced(ours, cell.mean, cell.standard_error))
        diverged = f"; {len(table) - len(ours)} more diverged" * (len(ours) < len(table))
        row = [
            cell.config + ", task-IL" * (cell.metric == "task_il_accuracy"),
            cell.method,
            f"{interval(cell.mean, cell.standard_error, cell.runs)} ({cell.runs})",
            f"{interval(ours.mean(), stats.sem(ours), len(ours))} ({len(ours)}{diverged})",
            f"{ours.mean() - cell.mean:+.2f}",
            "yes" if hit else "**no**",
        ]
        print(f"| {' | '.join(row)} |")
    print(f"\n{hits} of {len(cells)} cells are reproduced. ± is the half-width of a 95% interval.")
    sys.exit(hits < WANTED_SHARE * len(cells))


if __name__ == "__main__":
    try:
        main()
    except jaxcl.InputError as error:
        sys.exit(f"Error: {error}")
