"""Intervals and tests over seeds."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from jaxcl.errors import InputError

ERROR_BARS = {
    "ci95": "the half-width of a 95% interval (Student's t)",
    "sem": "its standard error",
    "sd": "the standard deviation",
}
MAX_PAIRS = 100_000


def error_bar(deviation: Any, count: Any, kind: str = "ci95", level: float = 0.95) -> Any:
    """From the sample's standard deviation. NaN for fewer than two values."""
    if kind == "sd":
        return deviation
    return (
        deviation
        / np.sqrt(count)
        * (stdtrit(np.asarray(count) - 1, (1 + level) / 2) if kind == "ci95" else 1)
    )


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's adjusted p-values. A NaN is no test."""
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def paired(scores: pd.DataFrame, baseline: str | None, sign: int) -> pd.DataFrame:
    """For `scores` [seed, method]: each method less the baseline, or less each earlier method."""
    names = list(scores.columns)
    if baseline is None and len(names) ** 2 / 2 > MAX_PAIRS:
        raise InputError(
            f"{len(names):,} methods make over {MAX_PAIRS:,} pairs. Name a baseline, or choose fewer."
        )
    parts = []
    for at, other in enumerate(names):
        if baseline not in (None, other):
            continue
        rivals = scores[names[at + 1 :]] if baseline is None else scores.drop(columns=other)
        gaps = rivals.sub(scores[other], axis=0)
        worst = (sign * gaps).fillna(np.inf).idxmin().astype("Int64").where(gaps.count() > 0)
        columns = {
            "baseline": other,
            "difference": gaps.mean(),
            "deviation": gaps.std(),
            "seeds": gaps.count(),
        }
        columns |= {
            "left_out": len(gaps) - gaps.count(),
            "wins": (sign * gaps > 0).sum(),
            "worst_seed": worst,
        }
        columns["worst_difference"] = sign * (sign * gaps).min()
        parts += [pd.DataFrame(columns).rename_axis("method").reset_index()] if len(gaps.columns) else []
    return pd.concat(parts, ignore_index=True)


def tested(pairs: pd.DataFrame) -> pd.DataFrame:
    """With paired t-tests and intervals, each alone and corrected for all the pairs."""
    deviation, seeds = pairs["deviation"], pairs["seeds"]
    t = (pairs["difference"].abs() / (deviation / np.sqrt(seeds))).mask(
        (pairs["difference"] == 0) & (seeds > 1), 0
    )
    p = 2 * stdtr(seeds.to_numpy() - 1, -t.to_numpy())
    together = 1 - 0.05 / max(int(np.isfinite(p).sum()), 1)
    found = {"ci95": error_bar(deviation, seeds), "ci95_family": error_bar(deviation, seeds, level=together)}
    return pairs.drop(columns="deviation").assign(**found, p=p, p_holm=holm(p))
