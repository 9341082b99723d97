"""All that a stream's rows tell about its drifts, as plain data."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcl.analysis.features import in_cells
from jaxcl.analysis.kinds import KNOWN_ROWS, REAL, Verdict, classify
from jaxcl.analysis.ramps import Ramp
from jaxcl.analysis.recurrence import contexts_of
from jaxcl.analysis.rows import Rows
from jaxcl.analysis.search import find_ramps
from jaxcl.analysis.series import Series, series_of
from jaxcl.analysis.two_sample import Sides
from jaxcl.streams.card import path_assumptions

# A shorter pause between two ramps borrows their ends.
ENOUGH_ROWS = 500
FINITE_ABOVE = 0.95

Stage = Callable[[str], Callable[[float], None]]


def findings(rows: Rows, false_alarm_rate: float, stage: Stage) -> tuple[dict[str, Any], Series]:
    """`stage(name)` begins one, and gives the function to which it tells each share that is done."""
    cells = in_cells(rows, stage("Reading rows"))
    series = series_of(cells)
    ramps = find_ramps(series, false_alarm_rate, stage("Looking for drifts"))
    spans, advance, found = (
        _in_rows(series, _visits(series, ramps)),
        stage("Naming their kinds"),
        dict[Ramp, Verdict](),
    )
    for ramp, sides in zip(ramps, itertools.pairwise(spans), strict=True):
        if min(map(np.ptp, sides)) > 1:
            verdict = classify(Sides.of(rows, *sides, series.rows(series.shortest)))
            found |= {ramp: verdict} if verdict.sizes else {}
        advance(1 / len(ramps))

    drifts = [_drift(series, *each) for each in found.items()]
    visits = _visits(series, list(found))
    path, edges = contexts_of(series, visits), [0, *(each["position"] for each in drifts), len(rows.y)]
    return {
        "rows": len(rows.y),
        "false_alarm_rate": false_alarm_rate,
        "drifts": drifts,
        "visits": [
            {"start": start, "stop": stop, "context": context}
            for (start, stop), context in zip(itertools.pairwise(edges), path, strict=True)
        ],
        "recurring_contexts": np.flatnonzero(np.bincount(path) > 1).tolist(),
        "alpha": 1 - len(drifts) / (len(rows.y) - 1),
        "autocorrelation": {
            "rows": round(series.rows(series.dependence.reach)),
            "dies_out": series.dependence.dies_out,
        },
        "assumptions": _assumptions(rows, _in_rows(series, visits), drifts, cells.repeated)
        | path_assumptions(np.array(path)),
    }, series


def _assumptions(
    rows: Rows, spans: list[tuple[int, int]], drifts: list[dict[str, Any]], repeated: float
) -> dict[str, bool | None]:
    counts = np.stack([np.bincount(rows.y[slice(*each)], minlength=len(rows.labels)) for each in spans])
    expected = counts.sum(1, keepdims=True) * (counts / counts.sum(1, keepdims=True)).max(0)
    found, possible = (any(REAL in each[name] for each in drifts) for name in ("kinds", "cannot_tell"))
    return {
        # A label is gone if it has under a hundredth of the rows that its best share would give it.
        "concept_stationarity": not ((counts < expected / 100) & (expected >= KNOWN_ROWS)).any(),
        "target_stationarity": None if possible and not found else not found,
        "finite_world": repeated > FINITE_ABOVE,
        "criterion_stationarity": None,
    }


def _visits(series: Series, ramps: list[Ramp]) -> list[tuple[int, int]]:
    """The cells of each context, clear of the drifts."""
    visits = []
    for before, after in itertools.pairwise([Ramp(0, 0), *ramps, Ramp(series.length, series.length)]):
        first, stop = before.last, after.first
        if series.rows(stop - first) < ENOUGH_ROWS:
            first, stop = first - (before.last - before.first) // 4, stop + (after.last - after.first) // 4
        visits.append((first, stop))
    return visits


def _in_rows(series: Series, visits: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(int(series.edges[first]), int(series.edges[stop])) for first, stop in visits]


def _drift(series: Series, ramp: Ramp, verdict: Verdict) -> dict[str, Any]:
    start, stop = map(int, series.edges[list(ramp)])
    return {
        "position": (start + stop) // 2,
        "kinds": list(verdict.sizes),
        "sizes": verdict.sizes,
        "cannot_tell": verdict.cannot_tell,
        "overlap": verdict.overlap,
        "intensity": "gradual" if stop > start else "abrupt",
        "start": start,
        "stop": stop,
    }
