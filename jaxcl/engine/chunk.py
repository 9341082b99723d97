"""The host loop that takes one chunk of lanes from start to end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcl import leaves
from jaxcl.engine import training
from jaxcl.engine.examiner import Examiner
from jaxcl.engine.groups import Group, Run
from jaxcl.engine.lane import Carry, Lane, Program
from jaxcl.engine.trace import Trace
from jaxcl.learners.memory import Stored
from jaxcl.streams.reader import Source

LABEL_BYTES = 4


class Snapshot(NamedTuple):
    """A chunk between two segments. All but `pause` has an entry for each run."""

    pause: int
    """The number of the pause that the lanes are heading for."""
    done: np.ndarray
    carry: dict[str, np.ndarray]
    measured: list[dict[str, Any]]

    def of(self, places: Sequence[int]) -> "Snapshot":
        carry = {name: leaf[list(places)] for name, leaf in self.carry.items()}
        return Snapshot(self.pause, self.done[list(places)], carry, [self.measured[at] for at in places])


class Watcher:
    """What the loop tells, and lets its caller stop it by raising."""

    pauses: Sequence[int] = ()
    """Further steps at which a segment is to end."""

    def before(self, program: Program, lanes: Lane, source: Source, carry: Carry) -> None:
        """The lanes have started, and their first segment is next."""

    def between(self, share: float, snapshot: Callable[[], Snapshot]) -> None:
        """A segment is done, which came to `share` runs."""

    def looked(self, examiner: Examiner) -> None:
        """The lanes have reached a pause, and the examiner has seen them."""


def run_chunk(
    group: Group,
    runs: Sequence[Run],
    width: int,
    source: Source,
    device: jax.Device,
    watcher: Watcher = Watcher(),  # noqa: B008
    saved: Snapshot | None = None,
) -> list[Trace]:
    """Trains and tests `runs` as `width` lanes, from the start or from where `saved` was taken."""
    traces = [Trace.empty(setup.plan(seed), setup.evaluation) for setup, seed in runs]
    # Spare lanes repeat the last run, so that every chunk of a group has one shape.
    owners = np.minimum(np.arange(width), len(runs) - 1)
    lanes = group.lanes([runs[at] for at in owners], [traces[at].plan for at in owners])
    lanes, program = jax.device_put(lanes, device), group.program
    totals = np.array([traces[at].plan.steps for at in owners], np.int32)
    pauses = [np.union1d(traces[at].pauses, watcher.pauses) for at in owners]
    stops = np.stack(
        [np.pad(each, (0, max(map(len, pauses)) - len(each)), "edge") for each in pauses], 1
    ).astype(np.int32)

    if saved is None:
        carry, done, first = training.start(program, lanes, source), np.zeros(width, np.int32), 0
    else:
        shapes, widened = training.start.eval_shape(program, lanes, source), saved.of(owners.tolist())
        # A copy, since the carry is donated.
        carry = jax.device_put(leaves.filled(shapes, widened.carry), device, may_alias=False)
        done, first = widened.done.astype(np.int32), saved.pause
        for trace, measured in zip(traces, saved.measured, strict=True):
            trace.resume(measured)
    watcher.before(program, lanes, source, carry)

    examiner = Examiner(group, lanes, source)

    def snapshot() -> Snapshot:
        examiner.catch_up()
        own = {name: leaf[: len(runs)] for name, leaf in leaves.named(carry).items()}
        return Snapshot(number, done[: len(runs)], own, [trace.so_far() for trace in traces])

    shown = 0.0
    for number in range(first, len(stops)):
        while (left := (stops[number] - done).max()) > 0:
            until = np.maximum(stops[number] - max(left - program.segment_steps, 0), done)
            carry, scores = training.train_segment(program, lanes, source, carry, done, until)
            scores = jax.device_get(scores)
            for lane, trace in enumerate(traces):
                idle = program.segment_steps - (until[lane] - done[lane])
                trace.add_online(done[lane], {name: values[lane, idle:] for name, values in scores.items()})
            done, share = until, (until / totals)[: len(runs)].sum()
            watcher.between(share - shown, snapshot)
            shown = share
        live = {lane: trace for lane, trace in enumerate(traces) if number < len(pauses[lane])}
        examiner.look(carry, done, live)
        if number == len(stops) - 1:
            examiner.catch_up()
        watcher.looked(examiner)
    holdings = _holdings(carry, source, lanes)
    for lane, trace in enumerate(traces):
        trace.cost |= leaves.of_lane(holdings, lane)
        trace.final = functools.partial(leaves.of_lane, carry, lane)
    return traces


def _holdings(carry: Carry, source: Source, lanes: Lane) -> dict[str, np.ndarray]:
    """A memory holds handles. Its examples count at the size that they have in the dataset."""
    none, problem = np.zeros(len(carry.last_boundary), np.int64), lanes.stream.form.problem
    parts = jax.tree.leaves(carry.state, is_leaf=lambda part: isinstance(part, Stored))
    filled = (np.asarray(part.filled).reshape(len(none), -1) for part in parts if isinstance(part, Stored))
    held = sum((each.sum(1) for each in filled), none)
    example = math.prod(problem.input_shape) * (4 if source.x is None else source.x.itemsize) + LABEL_BYTES
    state = sum(leaf.nbytes for leaf in jax.tree.leaves(carry.state)) // len(none)
    return {"state_bytes": none + state, "stored_examples": held, "stored_bytes": held * example}
