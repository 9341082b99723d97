"""The host loop that takes one chunk of lanes from start to end."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcl.engine import plasticity, testing, training
from jaxcl.engine.evaluation import Checkpoints, Evaluation, evenly
from jaxcl.engine.groups import Group, Run
from jaxcl.engine.lane import Carry, Lane, Program
from jaxcl.learners.classifier import Classifier
from jaxcl.streams.plan import Plan
from jaxcl.streams.reader import Source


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
    pauses = [traces[at].pauses for at in owners]
    stops = np.stack([np.pad(each, (0, max(map(len, pauses)) - len(each)), "edge") for each in pauses], 1)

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
        live = {lane: trace for lane, trace in enumerate(traces) if number < len(pauses[lane])}
        _look(program, lanes, source, carry, done, live)
    for lane, trace in enumerate(traces):
        trace.final = functools.partial(_lane_of, carry, lane)
    return traces


def _look(
    program: Program, lanes: Lane, source: Source, carry: Carry, done: np.ndarray, traces: dict[int, Trace]
) -> None:
    """Tests and measures the lanes that are due."""
    predictors, finite = testing.freeze(program, lanes, source, carry, done)
    arguments = (program, lanes.stream, source, predictors, carry._replace(state=None), done)
    if due := [lane for lane, trace in traces.items() if done[lane] in trace.checkpoints.steps]:
        sums = jax.device_get(testing.score_contexts(*arguments))
        for lane in due:
            traces[lane].add_test(_lane_of(sums, lane))
    due = [lane for lane, trace in traces.items() if done[lane] in trace.measure_steps]
    if due and isinstance(predictors, Classifier):
        measures = jax.device_get(plasticity.measure(*arguments))
        for lane in due:
            traces[lane].measures.append(_lane_of(measures, lane))
    for lane, trace in traces.items():
        trace.diverged |= not np.asarray(finite)[lane]


def _lane_of(tree: Any, lane: int) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[lane], tree)
