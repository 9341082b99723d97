"""How each metric is named, scaled and ranked when it is shown."""

import math
import re
from dataclasses import dataclass

import pandas as pd

from jaxcl.errors import InputError, unknown

# What a table shows unless it is told otherwise.
USUAL = (
    "final_accuracy",
    "latest_truth_accuracy",
    "task_il_accuracy",
    "final_rmse",
    "latest_truth_rmse",
    "forgetting",
    "anytime_accuracy",
    "lowest_old_accuracy",
    "online_accuracy",
    "online_rmse",
    "cumulative_reward",
    "regret",
    "cumulative_loss",
    "alarms",
    "false_alarms",
    "missed_drifts",
    "detection_delay",
    "dead_units",
    "weight_norm",
    "feature_rank",
)
# The first of these that the runs have ranks them.
HEADLINES = ("regret", "final_accuracy", "final_rmse", "online_accuracy", "online_rmse")
# Differences of accuracy, or in a regression of the RMSE.
_CHANGES = ("forgetting", "backward_transfer", "forward_transfer", "stability_gap")
_SPELLINGS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "flops": "FLOPs",
    "task il": "task-IL",
    "latest truth": "latest-truth",
}


@dataclass(frozen=True)
class Measure:
    name: str
    in_percent: bool
    typical: float
    """The size by which a column gets its number of decimals."""

    @classmethod
    def of(cls, name: str, runs: pd.DataFrame) -> "Measure":
        """A metric of these runs, or a score of their tests."""
        classifies = has(runs, "final_accuracy") or has(runs, "online_accuracy")
        typical = runs[name].abs().median() if has(runs, name) else 0
        return cls(name, name.endswith("accuracy") or (name in _CHANGES and classifies), typical)

    @property
    def title(self) -> str:
        words = self.name.replace("_", " ")
        return (
            re.sub("|".join(_SPELLINGS), lambda found: _SPELLINGS[found[0]], words) + " %" * self.in_percent
        )

    @property
    def scale(self) -> int:
        return 100 if self.in_percent else 1

    @property
    def sign(self) -> int:
        """1 if more is better, and else −1."""
        return 1 if self.name.endswith(("accuracy", "reward", "transfer", "feature_rank")) else -1

    def shown(self, mean: float, error: float = math.nan) -> str:
        if pd.isna(mean):
            return ""
        size = max(abs(mean), 0 if pd.isna(error) else error)
        form = ".1f" if self.in_percent else ".3g"
        if (
            not self.in_percent
            and size < 1e7
            and (decimals := max(_decimals(self.typical, 3), _decimals(size, 2))) < 7
        ):
            form = f".{decimals}f"
        text = f"{mean * self.scale:z{form}}"
        return text if pd.isna(error) else f"{text} ± {error * self.scale:{form}}"


def _decimals(size: float, digits: int) -> int:
    return max(digits - 1 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 0


def has(table: pd.DataFrame, column: str) -> bool:
    return column in table and bool(table[column].notna().any())


def measure_of(runs: pd.DataFrame, metric: str | None) -> Measure:
    """That column of the runs, or by default their headline metric."""
    if metric is None:
        # If all diverged, no column tells what would have been measured.
        metric = next((name for name in HEADLINES if has(runs, name)), "cumulative_loss")
    if metric not in (numeric := runs.select_dtypes("number").columns):
        raise unknown("metric", metric, numeric)
    return Measure.of(metric, runs)


def measured(runs: pd.DataFrame, metric: str | None) -> Measure:
    """The same, for a metric that at least one of them must have."""
    if not has(runs, (measure := measure_of(runs, metric)).name):
        cause = "all of them diverged" if (runs["status"] != "ok").all() else "it has no meaning for them"
        raise InputError(f"These runs have no {measure.name}: {cause}.")
    return measure


def usual_metrics(runs: pd.DataFrame) -> list[str]:
    """Without those that only repeat another."""
    twins = {"task_il_accuracy": "final_accuracy", "cumulative_loss": "regret"}
    return [
        name
        for name in USUAL
        if has(runs, name) and not (twins.get(name) in runs and runs[name].equals(runs[twins[name]]))
    ] or ["cumulative_loss"]


def score_name(tests: pd.DataFrame, score: str | None) -> str:
    """That column of the tests, or by default the accuracy or, in a regression, the RMSE."""
    known = tests.columns.drop(["run", "step", "row", "context"], errors="ignore")
    # Runs that all diverged tell nothing, and then the columns decide.
    is_regression = "accuracy" not in known or has(tests, "rmse")
    if (score := score or ("rmse" if is_regression else "accuracy")) not in known:
        raise unknown("score", score, known)
    return score
