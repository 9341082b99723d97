"""The host loop that takes one chunk of lanes from start to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxcl.engine import testing, training
from jaxcl.engine.evaluation import Checkpoints, Evaluation, evenly
from jaxcl.engine.groups import Group, Run
from jaxcl.streams.plan import Plan
from jaxcl.streams.reader import Source


@dataclass
class Trace:
    """What was measured in one run. Sums are kept in float64 on the host, so long ones keep growing."""

    plan: Plan
    checkpoints: Checkpoints
    every: int | None
    curve_steps: np.ndarray
    online: dict[str, np.ndarray] = field(default_factory=dict)
    """Each score's sum between one curve step and the next."""
    tests: list[dict[str, np.ndarray]] = field(default_factory=list)
    """For each checkpoint, each score's mean on each context."""
    diverged: bool = False

    @classmethod
    def empty(cls, plan: Plan, evaluation: Evaluation) -> "Trace":
        checkpoints = evaluation.checkpoints(plan)
        curve_steps = np.union1d(evenly(plan.steps, evaluation.curve_points), checkpoints.steps[1:])
        return cls(plan, checkpoints, evaluation.every, curve_steps)

    def add_online(self, first: int, scores: dict[str, np.ndarray]) -> None:
        """Adds the scores of consecutive steps."""
        point = np.searchsorted(self.curve_steps, first + np.arange(len(scores["rows"])), side="right")
        for name, values in scores.items():
            self.online[name] = self.online.get(name, 0) + np.bincount(point, values, len(self.curve_steps))
        self.diverged |= not np.isfinite(scores["loss"]).all()

    def add_test(self, sums: dict[str, np.ndarray]) -> None:
        self.tests.append(
            {name: values / self.plan.cut.test.sizes.astype(float) for name, values in sums.items()}
        )
        self.diverged |= not np.isfinite(sums["loss"]).all()


def run_chunk(
    group: Group,
    runs: Sequence[Run],
    width: int,
    source: Source,
    device: jax.Device,
    advance: Callable[[float], None],
) -> list[Trace]:
    """Trains and tests `runs` as `width` lanes. `advance` is told of every share of a run that is done."""
    traces = [Trace.empty(setup.plan(seed), setup.evaluation) for setup, seed in runs]
    # Spare lanes repeat the last run, so that every chunk of a group has one shape.
    owners = np.minimum(np.arange(width), len(runs) - 1)
    lanes = group.lanes([runs[at] for at in owners], [traces[at].plan for at in owners])
    lanes, program = jax.device_put(lanes, device), group.program
    totals = np.array([traces[at].plan.steps for at in owners], np.int32)
    stops = np.tile(totals, (max(1, *(len(trace.checkpoints.steps) for trace in traces)), 1))
    for lane, at in enumerate(owners):
        stops[: len(traces[at].checkpoints.steps), lane] = traces[at].checkpoints.steps

    carry, done = training.start(program, lanes, source), np.zeros(width, np.int32)
    for number, stop in enumerate(stops):
        while (left := (stop - done).max()) > 0:
            until = np.maximum(stop - max(left - program.segment_steps, 0), done)
            carry, scores = training.train_segment(program, lanes, source, carry, done, until)
            scores = jax.device_get(scores)
            for lane, trace in enumerate(traces):
                idle = program.segment_steps - (until[lane] - done[lane])
                trace.add_online(done[lane], {name: values[lane, idle:] for name, values in scores.items()})
            advance(((until - done) / totals)[: len(runs)].sum())
            done = until
        predictors, finite = testing.freeze(program, lanes, source, carry, done)
        due = [lane for lane, trace in enumerate(traces) if number < len(trace.checkpoints.steps)]
        if due:
            sums = testing.score_contexts(
                program, lanes.stream, source, predictors, carry._replace(state=None), done
            )
            sums = jax.device_get(sums)
            for lane in due:
                traces[lane].add_test({name: values[lane] for name, values in sums.items()})
        for trace, is_finite in zip(traces, np.asarray(finite), strict=False):
            trace.diverged |= not is_finite
    return traces
