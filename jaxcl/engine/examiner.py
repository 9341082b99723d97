"""Tests and measures the lanes of a chunk at its pauses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxcl import leaves
from jaxcl.engine import plasticity, testing
from jaxcl.engine.groups import Group
from jaxcl.engine.lane import Carry, Lane
from jaxcl.engine.trace import Trace
from jaxcl.learners.classifier import Classifier
from jaxcl.streams.reader import Source


@dataclass
class Examiner:
    """Tests wait until `Group.tests_at_once` of them can share the work on their inputs."""

    group: Group
    lanes: Lane
    source: Source
    waiting: list[tuple[testing.Frozen, dict[int, Trace]]] = field(default_factory=list)

    def look(self, carry: Carry, done: np.ndarray, traces: Mapping[int, Trace]) -> None:
        """At those of the lanes that are due."""
        program, source = self.group.program, self.source
        frozen, finite = testing.freeze(program, self.lanes, source, carry, done)
        if tested := {lane: each for lane, each in traces.items() if done[lane] in each.checkpoints.steps}:
            self.waiting.append((frozen, tested))
        if len(self.waiting) == self.group.tests_at_once:
            self.catch_up()
        due = [lane for lane, trace in traces.items() if done[lane] in trace.measure_steps]
        if due and isinstance(frozen.predictor, Classifier):
            measures = plasticity.measure(program, self.lanes.stream, source, frozen)
            for lane in due:
                traces[lane].measures.append(leaves.of_lane(measures, lane))
        for lane, trace in traces.items():
            trace.diverged |= not np.asarray(finite)[lane]

    def catch_up(self) -> None:
        if not self.waiting:
            return
        sums = testing.score_contexts(*self.arguments([frozen for frozen, _ in self.waiting]))
        for moment, (_, tested) in enumerate(self.waiting):
            for lane, trace in tested.items():
                trace.add_test(
                    {name: values[:, moment] for name, values in leaves.of_lane(sums, lane).items()}
                )
        self.waiting.clear()

    def arguments(self, moments: list[testing.Frozen]) -> tuple[Any, ...]:
        """Those of `score_contexts`, in one shape for any number of moments."""
        padded = moments + moments[-1:] * (self.group.tests_at_once - len(moments))
        return self.group.program, self.lanes.stream, self.source, padded, np.int32(len(moments))
