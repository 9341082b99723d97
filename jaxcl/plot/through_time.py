"""Figures of a score through the stream, with a line and a band for each method."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxcl.errors import InputError, unknown
from jaxcl.plot import style
from jaxcl.plot.contexts import card_number, score_of, tests_of
from jaxcl.results.entries import ENTRY, PROBLEM, leading
from jaxcl.results.measures import Measure, has, measured
from jaxcl.results.results import Results
from jaxcl.results.statistics import error_bar

MOST_POINTS, MOST_MARKS, LOG_SCALE_ABOVE = 1500, 120, 30


def accuracy(results: Results, score: str | None = None, *, ax: Axes | None = None, **where: Any) -> Axes:
    """The mean test score on the contexts begun so far. For regression it is the RMSE."""
    runs, is_cut = _lines(results, where)
    tests, over = tests_of(results, runs), "all contexts"
    measure = score_of(tests, score, runs)
    if has(results.contexts, "first_step"):
        first = tests.merge(results.contexts, "left", ["run", "context"])["first_step"].to_numpy()
        tests, over = tests[first < tests["step"]], "the contexts so far"
    series = tests.groupby(["run", "step"])[measure.name].mean()
    return _bands(
        results,
        runs,
        series * measure.scale,
        f"{results.info.get('scored_on', 'test')} {measure.title} on {over}",
        is_cut,
        ax,
    )


def stability_gap(
    results: Results, score: str | None = None, context: int = 0, *, ax: Axes | None = None, **where: Any
) -> Axes:
    """One context's test score, finely enough to show its dip when the next begins."""
    runs, is_cut = _lines(results, where)
    tests = tests_of(results, runs)
    if not (
        tests["row"].isna() & (tests["step"] > 0) & (tests["step"] < tests["run"].map(runs["updates"]))
    ).any():
        raise InputError("The stability gap lies between the matrix's rows. Run with evaluation.every set.")
    if context not in (contexts := tests["context"].unique()):
        raise unknown("context", context, contexts)
    measure = score_of(tests, score, runs)
    series = tests[tests["context"] == context].set_index(["run", "step"])[measure.name]
    return _bands(
        results,
        runs,
        series * measure.scale,
        f"{results.info.get('scored_on', 'test')} {measure.title} on context {context}",
        is_cut,
        ax,
    )


def online(results: Results, score: str | None = None, *, ax: Axes | None = None, **where: Any) -> Axes:
    """The online "accuracy", "reward", "rmse", "mae" or "loss" from one point of the curve to the next."""
    runs, is_cut = _lines(results, where)
    curves = _curves_of(results, runs)
    known = [name for name in ("reward", "accuracy", "rmse", "mae", "loss") if has(curves, f"online_{name}")]
    if (score := score or known[0]) not in known:
        raise unknown("score", score, known)
    measure, power, rows = (
        Measure.of(f"online_{score}", runs),
        2 if score == "rmse" else 1,
        curves["online_examples"],
    )
    totals = pd.DataFrame({"sum": curves[measure.name] ** power * rows, "rows": rows})
    gained = totals - totals.groupby("run").shift(fill_value=0)
    series = (gained["sum"].clip(lower=0) / gained["rows"].where(gained["rows"] > 0)) ** (1 / power)
    return _bands(results, runs, series * measure.scale, measure.title, is_cut, ax)


def cumulative(results: Results, metric: str | None = None, *, ax: Axes | None = None, **where: Any) -> Axes:
    """The cumulative loss or, under reward feedback, the regret; or any other column of `curves`."""
    runs, is_cut = _lines(results, where)
    curves = _curves_of(results, runs)
    metric = metric or ("regret" if has(curves, "regret") else "cumulative_loss")
    if not has(curves, metric):
        raise unknown("metric", metric, curves.dropna(axis=1, how="all").columns)
    measure = Measure.of(metric, runs)
    series = curves[metric].dropna() * measure.scale
    ax = _bands(results, runs, series, measure.title, is_cut, ax)
    # One unstable method must not flatten all the others.
    if (ends := series.groupby("run").last()).max() > LOG_SCALE_ABOVE * ends.min() > 0:
        ax.set_yscale("log")
        ax.set_ylim(series[series > 0].min(), min(ends.max(), LOG_SCALE_ABOVE**2 * ends.min()) * 2)
    return ax


def _lines(results: Results, where: dict[str, Any]) -> tuple[pd.DataFrame, bool]:
    """The runs to draw, and whether some were left out."""
    runs = style.runs_of(results, where)
    kept = leading(runs, measured(runs, None))
    return kept, len(kept) < len(runs)


def _curves_of(results: Results, runs: pd.DataFrame) -> pd.DataFrame:
    curves = results.curves[results.curves["run"].isin(runs.index)]
    if not has(curves, "cumulative_loss"):
        raise InputError("These runs have no online metrics, since joint training does not meet the stream.")
    return curves.set_index(["run", "step"])


def _bands(
    results: Results, runs: pd.DataFrame, series: pd.Series, title: str, is_cut: bool, ax: Axes | None
) -> Axes:
    """`series` is indexed by run and step. NaN leaves a gap, as where repeated epochs are not scored."""
    ax, ends, lines = style.axes_for(ax), _ends_of_visits(results, runs), {}
    visits, points = max(map(len, ends.values()), default=0), {}
    for run, own in series.groupby("run"):
        x = own.index.get_level_values("step").to_numpy(float)
        if run in ends:
            x = np.interp(x, np.r_[0, ends[run]], np.arange(len(ends[run]) + 1))
        elif ends:
            x = x * visits / runs["updates"][run]
        points[run] = x, own.to_numpy()
    entries = runs.groupby(ENTRY, sort=False)
    for number, (entry, own) in zip(style.numbers(results, entries["method"].first()), entries, strict=True):
        name = style.with_losses(str(entry), (own["status"] != "ok").sum(), len(own))
        looks = style.line_style(number)
        if curves := [points[run] for run in own.index if run in points]:
            x, mean, error = _mean_curve(curves)
            (lines[name],) = ax.plot(
                x, mean, lw=1.4, marker="o" if len(x) <= 12 else "", markersize=3, **looks
            )
            ax.fill_between(x, mean - error, mean + error, color=looks["color"], alpha=0.18, lw=0)
    marks, note = (range(1, visits), "") if ends else _drift_steps(results, runs)
    for mark in marks if len(marks) <= MOST_MARKS else ():
        ax.axvline(mark, color="0.75" if len(marks) < 30 else "0.9", lw=0.6, zorder=0)
    ax.set(xlabel="visits done" if ends else f"step{note}", ylabel=style.plain(title), xlim=(0, None))
    if "%" in title:
        ax.set_ylim(*np.clip(ax.get_ylim(), -2, 102))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    style.legend(ax, list(lines.values()), list(lines), "each method's best" if is_cut else None)
    return style.titled(ax, runs[PROBLEM].iloc[0], style.over_seeds(results, runs["seed"].nunique()))


def _mean_curve(curves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where all the seeds have values. They are joined by straight lines."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x for x, _ in curves]).clip(first, last))
    grid = grid if len(grid) <= max(MOST_POINTS, len(curves[0][0])) else np.linspace(first, last, MOST_POINTS)
    values = pd.DataFrame(np.stack([np.interp(grid, *curve) for curve in curves]))
    return (
        grid,
        values.mean(skipna=False).to_numpy(),
        error_bar(values.std(skipna=False), len(values)).to_numpy(),
    )


def _ends_of_visits(results: Results, runs: pd.DataFrame) -> dict[Any, np.ndarray]:
    """For the runs that were tested after each. Seeds' visits differ in length, and are lined up by these."""
    complete = runs.index[runs.filter(like="average_incremental").notna().any(axis=1)]
    if complete.empty:
        return {}
    rows = results.tests[results.tests["run"].isin(complete) & results.tests["row"].notna()]
    return dict(rows[rows["context"] == 0].groupby("run")["step"].unique())


def _drift_steps(results: Results, runs: pd.DataFrame) -> tuple[Any, str]:
    """Those of the card, if they hold for all the runs."""
    card = results.info["cards"][card_number(results, runs)]
    if card.get("timed_by_chance") and (runs["seed"] != card["seed"]).any():
        return [], " (each seed drifts at its own steps)"
    if "timeline" not in card or card["type"] == "unknown" or (runs["updates"] != card["steps"]).any():
        return [], ""
    return card["timeline"]["stop"][:-1], ""
