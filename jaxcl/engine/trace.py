"""What is measured in one run, as it builds up on the host."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxcl.engine.counting import COUNTS
from jaxcl.engine.evaluation import Checkpoints, Evaluation, evenly
from jaxcl.engine.lane import Carry
from jaxcl.streams.plan import Plan


@dataclass
class Trace:
    """What was measured in one run. Sums are kept in float64 on the host, so long ones keep growing."""

    plan: Plan
    checkpoints: Checkpoints
    every: int | None
    curve_steps: np.ndarray
    measure_steps: np.ndarray
    online: dict[str, np.ndarray] = field(default_factory=dict)
    """Each score's sum between one curve step and the next."""
    tests: list[dict[str, np.ndarray]] = field(default_factory=list)
    """For each checkpoint, each score's mean on each context."""
    measures: list[dict[str, np.ndarray]] = field(default_factory=list)
    cost: dict[str, Any] = field(default_factory=dict)
    """The `COUNTS` so far, and at the end what the learner holds."""
    learned: dict[str, Any] = field(default_factory=dict)
    """What meta-training ended with."""
    alarms: list[int] | None = None
    """The updates done at each; None without a detector."""
    diverged: bool = False
    final: Callable[[], Carry] = field(init=False)
    """Fetches the run's last carry from the device."""

    @classmethod
    def empty(cls, plan: Plan, evaluation: Evaluation) -> "Trace":
        checkpoints = evaluation.checkpoints(plan)
        measure_steps = evenly(plan.steps, evaluation.plasticity)
        points = [evenly(plan.steps, evaluation.curve_points), checkpoints.steps[1:], measure_steps]
        return cls(plan, checkpoints, evaluation.every, np.unique(np.concatenate(points)), measure_steps)

    @property
    def pauses(self) -> np.ndarray:
        """The steps at which the run is looked at."""
        return np.unique([*self.checkpoints.steps, *self.measure_steps, self.plan.steps])

    def so_far(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("online", "tests", "measures", "cost", "learned", "alarms", "diverged")
        }

    def resume(self, so_far: dict[str, Any]) -> None:
        """From what `so_far` gave, with lists for its arrays."""
        self.online, self.cost, self.learned = (
            _arrays(so_far[name]) for name in ("online", "cost", "learned")
        )
        self.diverged, self.alarms = bool(so_far["diverged"]), copy.copy(so_far["alarms"])
        self.tests, self.measures = (
            [_arrays(each) for each in so_far[name]] for name in ("tests", "measures")
        )

    def add_online(self, first: int, scores: dict[str, np.ndarray]) -> None:
        """Adds the scores and cost of consecutive steps."""
        if not (steps := len(scores["rows"])):
            return
        if (raised := scores.pop("alarm", None)) is not None:
            self.alarms = self.alarms or []
            self.alarms += (first + 1 + np.flatnonzero(raised)).tolist()
        low, high = np.searchsorted(self.curve_steps, (first, first + steps - 1), side="right")
        starts = np.concatenate([[0], self.curve_steps[low:high] - first])
        for name, values in scores.items():
            sums = np.add.reduceat(values, starts, dtype=np.float64)
            if name in COUNTS:
                self.add_cost({name: sums.sum()})
            else:
                self.online.setdefault(name, np.zeros(len(self.curve_steps)))[low : high + 1] += sums
        self.diverged |= not np.isfinite(scores["loss"]).all()

    def add_cost(self, counts: dict[str, Any]) -> None:
        self.cost |= {name: self.cost.get(name, 0) + np.float64(count) for name, count in counts.items()}

    def add_test(self, sums: dict[str, np.ndarray]) -> None:
        self.tests.append(
            {name: values / self.plan.cut.test.sizes.astype(float) for name, values in sums.items()}
        )
        self.diverged |= not np.isfinite(sums["loss"]).all()


def _arrays(scores: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(values, np.float64) for name, values in scores.items()}
