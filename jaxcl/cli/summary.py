"""The table that ends a run."""

import math
from typing import Any

import pandas as pd

from jaxcl.cli.terminal import console, printable, table
from jaxcl.results.results import Results

HEADERS = {
    "final_accuracy": "final\naccuracy %",
    "latest_truth_accuracy": "latest-truth\naccuracy %",
    "task_il_accuracy": "task-IL\naccuracy %",
    "final_rmse": "final\nRMSE",
    "latest_truth_rmse": "latest-truth\nRMSE",
    "forgetting": "forgetting",
    "anytime_accuracy": "anytime\naccuracy %",
    "lowest_old_accuracy": "lowest old\naccuracy %",
    "online_accuracy": "online\naccuracy %",
    "online_rmse": "online\nRMSE",
    "cumulative_loss": "cumulative\nloss",
    "alarms": "alarms",
    "false_alarms": "false\nalarms",
    "missed_drifts": "missed\ndrifts",
    "detection_delay": "delay,\nsteps",
    "dead_units": "dead\nunits",
    "weight_norm": "weight\nnorm",
    "feature_rank": "feature\nrank",
}
BASELINES = {
    "last_label_accuracy": "repeating the last label {:.2%}",
    "majority_accuracy": "the majority class {:.2%}",
    "last_value_rmse": "repeating the last value has RMSE {:.4g}",
    "mean_value_rmse": "the mean {:.4g}",
}


def print_summary(results: Results) -> None:
    out, summary = console(), results.summary()
    for scenario, rows in summary.groupby("scenario", sort=False):
        rows = rows.dropna(axis=1, how="all")
        shown = [name for name in HEADERS if name in rows]
        if "task_il_accuracy" in shown and rows["task_il_accuracy"].equals(rows["final_accuracy"]):
            shown.remove("task_il_accuracy")
        in_percent = {
            name
            for name in shown
            if "accuracy" in name or (name == "forgetting" and "final_accuracy" in shown)
        }
        headers = [HEADERS[name] + " %" * (name == "forgetting" and name in in_percent) for name in shown]
        grid = table("method", *headers, numbers_from=1)
        for row in rows.to_dict("records"):
            cells = [_estimate(row, name, name in in_percent) for name in shown]
            grid.add_row(printable(_name(row, results.info["swept"])), *cells)
        seeds = rows["runs"].iloc[0]
        spread = f"mean ± 95% interval over {seeds} seeds" if seeds > 1 else "one seed"
        out.print(f"{printable(scenario)}: {spread}", style="bold")
        out.print(grid)
        if baselines := [
            text.format(rows[name].mean())
            for name, text in BASELINES.items()
            if name in rows and rows[name].nunique() == 1
        ]:
            out.print(f"Online baselines: {', '.join(baselines)}.\n")
    if diverged := summary["diverged"].sum():
        out.print(f"{diverged} runs diverged and are left out of the means. Try a lower learning rate.")


def _name(row: dict[Any, Any], swept: list[str]) -> str:
    lines = [" ".join([row["method"], *(f"{name}={row[name]}" for name in swept if pd.notna(row.get(name)))])]
    return "\n".join(lines + [f"({row['diverged']} of {row['runs']} diverged)"] * bool(row["diverged"]))


def _estimate(row: dict[Any, Any], name: str, in_percent: bool) -> str:
    mean, half_width = row[name], row.get(f"{name}_ci95", math.nan)
    if pd.isna(mean):
        return ""
    scale, form = (100, ".1f") if in_percent else (1, ".0f" if 100 <= abs(mean) < 1e7 else "#.3g")
    spread = "" if pd.isna(half_width) else f"±{half_width * scale:{form}}"
    sound = row["runs"] - row["diverged"]
    seeds = f" ({counted} seeds)" if (counted := row.get(f"{name}_runs", sound)) < sound else ""
    return f"{mean * scale:{form}}{spread}{seeds}"
