"""Runs drift_study.toml, tuned for each protocol, and prints methods × drifts as Markdown."""

import argparse
from pathlib import Path

import pandas as pd
from scipy import stats

import jaxcl
from jaxcl.config import read_config

# The metric of each protocol, its scale, and whether more is better.
PROTOCOLS = {"final": ("final_accuracy", 100, True), "cumulative": ("online_loss", 1, False)}


def print_table(runs: pd.DataFrame, metric: str, scale: float, more_is_better: bool) -> None:
    """Bold marks the best and those that it does not beat; ↓ those that fine-tuning beats, seed by seed."""
    cells, sign = {}, 1 if more_is_better else -1
    for scenario, rows in runs.groupby("scenario", sort=False):
        scores = rows.pivot_table(metric, "seed", "method", sort=False, dropna=False) * scale
        best = (sign * scores.mean()).idxmax()

        def beats(winner: str, other: str, scores: pd.DataFrame = scores) -> bool:
            lead = (sign * (scores[winner] - scores[other])).dropna()
            return lead.median() > 0 and stats.wilcoxon(lead).pvalue < 0.05

        for method, own in scores.items():
            half_width, digits = own.sem() * stats.t.ppf(0.975, own.count() - 1), 1 if scale > 1 else 3
            text = f"{own.mean():.{digits}f} ± {half_width:.{digits}f}"
            text = text if beats(best, method) else f"**{text}**"
            text += " ↓" * bool(beats("finetune", method)) + f" ({own.isna().sum()} diverged)" * bool(
                own.hasnans
            )
            cells.setdefault(method, {})[scenario] = text
    columns = runs["scenario"].unique()
    print(f"\n| {metric} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    print(*(f"| {method} | {' | '.join(row.values())} |" for method, row in cells.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/drift_study"))
    out = parser.parse_args().out
    for protocol, reading in PROTOCOLS.items():
        config = read_config(Path(__file__).with_suffix(".toml"), [f"tuning.by={protocol}"])
        results = jaxcl.run(config, out=out / protocol)
        print_table(results.runs, *reading)
        if protocol == "final":
            print_table(results.select(scenario="relabelled"), "latest_truth_accuracy", *reading[1:])
        at_edge = [bool(each["at_edge"]) for each in results.info["tuned"]]
        print(f"\n{sum(at_edge)} of {len(at_edge)} winners lie at an edge of their grid.")


if __name__ == "__main__":
    main()
