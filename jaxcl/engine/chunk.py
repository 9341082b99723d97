"""The host loop that takes one chunk of lanes from start to end."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxcl import leaves
from jaxcl.engine import training
from jaxcl.engine.examiner import Examiner
from jaxcl.engine.groups import Group
from jaxcl.engine.lane import Carry, Lane
from jaxcl.engine.meta_chunk import meta_train
from jaxcl.engine.setups import Run
from jaxcl.engine.trace import Trace
from jaxcl.engine.watcher import META_TRAINING, Snapshot, Watcher
from jaxcl.learners.memory import memories_in
from jaxcl.streams.reader import Source

LABEL_BYTES = 4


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

    for trace, measured in zip(traces, saved.measured, strict=True) if saved else ():
        trace.resume(measured)
    saved = saved and saved.of(owners.tolist())
    if saved is None or saved.pause == META_TRAINING:
        carry, done, first = training.start(program, lanes, source), np.zeros(width, np.int32), 0
        watcher.before(program, lanes, source, carry)
        if group.meta:
            supports = jax.device_put(group.supports([runs[at] for at in owners]), device)
            carry = meta_train(group, lanes, supports, source, device, carry, traces, watcher, saved)
    else:
        carry = saved.carry_like(training.start.eval_shape(program, lanes, source), device)
        done, first = saved.done.astype(np.int32), saved.pause
        watcher.before(program, lanes, source, carry)
    examiner = Examiner(group, lanes, source)

    def snapshot() -> Snapshot:
        examiner.catch_up()
        return Snapshot.take(number, done, carry, traces)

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
            watcher.measured(traces, done)
            watcher.between(share - shown, snapshot)
            shown = share
        live = {lane: trace for lane, trace in enumerate(traces) if number < len(pauses[lane])}
        examiner.look(carry, done, live)
        if number == len(stops) - 1:
            examiner.catch_up()
        watcher.looked(examiner)
        watcher.measured(traces, done)
    holdings = _holdings(carry, source, lanes)
    for lane, trace in enumerate(traces):
        trace.cost |= leaves.of_lane(holdings, lane)
        trace.final = functools.partial(leaves.of_lane, carry, lane)
    return traces


def _holdings(carry: Carry, source: Source, lanes: Lane) -> dict[str, np.ndarray]:
    """A memory holds handles. Its examples count at the size that they have in the dataset."""
    none, problem = np.zeros(len(carry.last_boundary), np.int64), lanes.stream.form.problem
    memories = memories_in(carry.state)
    held = sum((np.asarray(each.filled).reshape(len(none), -1).sum(1) for each in memories), none)
    slots = sum(
        math.prod(jax.tree.leaves(each.handles)[0].shape[1 : each.filled.ndim + 1]) for each in memories
    )
    example = math.prod(problem.input_shape) * (4 if source.x is None else source.x.itemsize) + LABEL_BYTES
    state = sum(leaf.nbytes for leaf in jax.tree.leaves(carry.state)) // len(none)
    return {
        "state_bytes": none + state,
        "stored_examples": held,
        "stored_bytes": held * example,
        "memory_budget": none + slots,
    }
