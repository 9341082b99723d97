"""When a run is tested."""

from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from jaxcl.options import Options
from jaxcl.streams.plan import Plan

MARKOV_ROWS = 20


class Checkpoints(NamedTuple):
    steps: np.ndarray
    """The updates done at each test, from 0. Empty if the run is never tested."""
    rows: np.ndarray
    """The steps of the matrix's rows. Joint training is tested only at the last."""


class Evaluation(Options):
    """When the test sets are scored, and how finely the online curve is kept."""

    rows: NonNegativeInt | None = None
    """At most this many rows of the matrix, evenly spread; 0 turns it off. By default one after each
    visit, or 20 for a Markov chain."""
    every: PositiveInt | None = None
    """Also test every so many steps, for anytime accuracy and the stability gap."""
    curve_points: PositiveInt = 100
    """Evenly spread points of the online curve, besides those at the tests."""
    plasticity: NonNegativeInt = 0
    """Evenly spread points at which dead units, weight norm and feature rank are measured."""

    def checkpoints(self, plan: Plan) -> Checkpoints:
        none = np.zeros(0, np.int64)
        if not plan.cut.test.sizes.any() or (self.rows == 0 and not self.every):
            return Checkpoints(none, none)
        ends = plan.stream.schedule.visits.stop
        if plan.scenario.pattern.random:
            rows = evenly(plan.steps, MARKOV_ROWS if self.rows is None else self.rows)
        else:
            rows = ends if self.rows is None else ends[evenly(len(ends), self.rows) - 1]
        periodic = np.arange(0, plan.steps, self.every or plan.steps)
        return Checkpoints(
            np.unique([0, *(none if plan.stream.form.joint else rows), *periodic, plan.steps]), rows
        )


def evenly(total: int, count: int) -> np.ndarray:
    """At most `count` evenly spread numbers from 1 to `total`, the last being `total`."""
    count = min(count, total)
    return np.arange(1, count + 1) * total // max(count, 1)
