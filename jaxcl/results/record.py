"""From what the engine measured in one run to that run's rows in the result tables."""

import json
from typing import Any

import numpy as np

from jaxcl.engine.trace import Trace
from jaxcl.results import metrics
from jaxcl.results.assemble import Columns, Record
from jaxcl.streams.plan import Plan


def make_record(trace: Trace) -> Record:
    plan, scores = trace.plan, _test_scores(trace.plan, trace.tests)
    run: dict[str, Any] = {"status": "diverged" if trace.diverged else "ok", "updates": plan.steps}
    run |= {name: float(total) for name, total in (trace.cost | trace.learned).items()}
    if trace.diverged:
        scores = {name: np.full_like(values, np.nan) for name, values in scores.items()}
    elif scores:
        run |= _final(plan, scores) | _through_time(trace, scores)
    curve = {} if trace.diverged else curve_of(trace) | _measures(trace)
    run |= {name: values[-1] for name, values in curve.items() if name != "step"}
    if plan.stream.form.origin == "recorded" and not plan.stream.form.bandit:
        run |= metrics.naive_baselines(_played_labels(plan), plan.stream.form.problem.regression)
    detection, alarms = _alarms(trace)
    return Record(run | detection, _tests(trace, scores), curve, _contexts(plan), alarms)


def _alarms(trace: Trace) -> tuple[dict[str, float], Columns]:
    if trace.alarms is None or trace.diverged:
        return {}, {}
    steps, onsets = np.array(trace.alarms, np.int64), trace.plan.drift_onsets()
    found, delays = {"alarms": float(len(steps))}, np.full(len(steps), np.nan)
    if onsets is not None:
        delays = metrics.alarm_delays(steps, onsets)
        hits = delays[~np.isnan(delays)]
        found |= {"false_alarms": len(steps) - len(hits), "missed_drifts": len(onsets) - len(hits)}
        found |= {"detection_delay": hits.mean()} if len(hits) else {}
    return found, {"step": steps, "delay": delays} if len(steps) else {}


def test_means(trace: Trace, test: int) -> dict[str, float]:
    """Over the contexts begun so far; before training, over all."""
    begun = _first_steps(trace.plan) < (trace.checkpoints.steps[test] or np.inf)
    scores = _test_scores(trace.plan, [trace.tests[test]])
    return {f"test_{name}": values[0, begun].mean() for name, values in scores.items()}


def _first_steps(plan: Plan) -> np.ndarray:
    """[context]: the updates done before its first visit; NaN if it has none."""
    visits, steps = plan.stream.schedule.visits, np.full(len(plan.selection), np.nan)
    contexts, first = np.unique(visits.context, return_index=True)
    steps[contexts] = visits.start[first]
    return steps


def _test_scores(plan: Plan, tests: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Each score as [test, context]."""
    names = [name for name in (tests or [{}])[0] if plan.truth_changes or "latest_truth" not in name]
    return _as_reported({name: np.stack([test[name] for test in tests]) for name in names})


def _as_reported(means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name.replace("squared_error", "rmse").replace("absolute_error", "mae"): (
            np.sqrt(values) if name.endswith("squared_error") else values
        )
        for name, values in means.items()
    }


def _final(plan: Plan, scores: dict[str, np.ndarray]) -> dict[str, float]:
    contexts = np.unique(plan.stream.schedule.visits.context)
    last = {name: values[-1, contexts] for name, values in scores.items()}
    final = {name if "_" in name else f"final_{name}": values.mean() for name, values in last.items()}
    final["current_loss"] = last["loss"].sum()
    if "accuracy" in last:
        final["pooled_accuracy"] = np.average(last["accuracy"], weights=plan.cut.test.sizes[contexts])
    return final


def _through_time(trace: Trace, scores: dict[str, np.ndarray]) -> dict[str, float]:
    """For regression these are taken on minus the RMSE, so that their signs mean the same."""
    visits, steps = trace.plan.stream.schedule.visits, trace.checkpoints.steps
    if trace.plan.stream.form.joint:
        return {}
    unit, sign = ("accuracy", 1) if "accuracy" in scores else ("rmse", -1)
    quality = sign * scores[unit]
    found: dict[str, float] = {}
    # Without a row for every visit the peaks would be missed, and forgetting understated.
    if not trace.plan.scenario.pattern.random and len(trace.checkpoints.rows) == len(visits.stop):
        before, after = np.searchsorted(steps, (visits.start, visits.stop))
        found |= metrics.matrix_metrics(quality[after], quality[0], visits.context)
        if trace.plan.stream.schedule.blend is None:
            so_far = np.cumsum(trace.online["rows"])[np.searchsorted(trace.curve_steps, visits.stop)]
            found["context_cumulative_loss"] = (
                np.diff(so_far, prepend=0) @ scores["loss"][before, visits.context]
            )
            found["context_online"] = quality[before, visits.context].mean()
        else:
            # By the time that a gradual visit begins, its context has been trained on.
            found.pop("forward_transfer", None)
    if trace.every:
        found |= metrics.anytime_metrics(quality, steps, trace.every, visits.context, visits.stop)
        if (periodic := (steps % trace.every == 0) & (steps > 0) & (steps < trace.plan.steps)).any():
            coming = visits.context[np.searchsorted(visits.stop, steps[periodic], side="right")]
            found["anytime_current_loss"] = scores["loss"][periodic, coming].mean()
    for level in found.keys() & {"average_incremental", "context_online", "anytime", "lowest_old"}:
        name = f"{level}_{unit}".replace("lowest_old_rmse", "highest_old_rmse")
        found[name] = sign * found.pop(level)
    return found


def curve_of(trace: Trace) -> Columns:
    if trace.plan.stream.form.joint or not trace.online:
        return {}
    totals = {name: np.cumsum(sums) for name, sums in trace.online.items()}
    rows = np.where(totals["rows"] > 0, totals["rows"], np.nan)
    means = _as_reported({f"online_{name}": sums / rows for name, sums in totals.items() if name != "rows"})
    counts = {"step": trace.curve_steps, "online_examples": totals["rows"].astype(np.int64)}
    rewards = {"cumulative_reward": totals["reward"], "regret": totals["loss"]} if "reward" in totals else {}
    return counts | {"cumulative_loss": totals["loss"]} | rewards | means


def _measures(trace: Trace) -> Columns:
    if not trace.measures:
        return {}
    columns = {name: np.full(len(trace.curve_steps), np.nan) for name in trace.measures[0]}
    for name, column in columns.items():
        column[np.searchsorted(trace.curve_steps, trace.measure_steps)] = [
            each[name] for each in trace.measures
        ]
    return {"step": trace.curve_steps} | columns


def _tests(trace: Trace, scores: dict[str, np.ndarray]) -> Columns:
    if not scores:
        return {}
    (steps, rows), contexts = trace.checkpoints, scores["loss"].shape[1]
    in_matrix = np.isin(steps, rows[-1:] if trace.plan.stream.form.joint else rows)
    row = np.where(in_matrix, np.searchsorted(rows, steps), np.nan)
    places = {
        "step": steps.repeat(contexts),
        "row": row.repeat(contexts),
        "context": np.tile(np.arange(contexts), len(steps)),
    }
    return places | {name: values.ravel() for name, values in scores.items()}


def _contexts(plan: Plan) -> Columns:
    classes = np.array(plan.draft.material.classes or (), dtype=object)
    return {
        "context": np.arange(len(plan.selection)),
        "classes": [
            json.dumps(classes[order].tolist(), ensure_ascii=False) for order in plan.classes_by_context()
        ],
        "train_examples": plan.cut.train.sizes,
        "test_examples": plan.cut.test.sizes,
        "first_step": _first_steps(plan),
    }


def _played_labels(plan: Plan) -> np.ndarray:
    y, pool = plan.draft.material.source.y, plan.cut.train
    parts = []
    for context in plan.stream.schedule.visits.context:
        part = y[pool.group_start[context, 0] :][: pool.sizes[context]]
        parts.append(part if plan.draft.names is None else plan.draft.labels[context, part])
    return np.concatenate(parts)
