"""The training programs: start the lanes, then carry them through one segment of their streams at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Batch
from jaxcl.control import Carried, compiled
from jaxcl.engine.counting import COUNTS, uncounted
from jaxcl.engine.lane import NEVER, Carry, Lane, Program, make_world
from jaxcl.engine.metering import metered
from jaxcl.engine.scores import score_rows
from jaxcl.learners.learner import Arrival
from jaxcl.randomness import derive, shuffled
from jaxcl.streams.reader import Reader, Source
from jaxcl.streams.scaler import Scaler
from jaxcl.streams.stream import Draw, Handles

# The first spares copies of the weights in every step. Other backends pass over both.
COMPILER_OPTIONS = {"xla_cpu_copy_insertion_use_region_analysis": True, "xla_cpu_prefer_vector_width": 512}


class Ahead(NamedTuple):
    """What each step of a segment will bring, drawn in bulk."""

    step: Array
    key: Array
    draw: Draw
    due: Array
    """Whether the step is one of this lane's."""
    boundary: Array
    """Whether a boundary follows it."""


class Notes(NamedTuple):
    """What a step leaves to be summed up after the segment."""

    logits: Array
    cost: Array
    alarm: Array | None


@compiled(static_argnums=0)
def start(program: Program, lanes: Lane, source: Source) -> Carry:
    def one(lane: Lane) -> Carry:
        problem = lane.stream.form.problem
        scaler = None if source.standardize is None else Scaler.empty(len(source.standardize))
        carry = Carry(None, scaler, jnp.full(problem.outputs, NEVER, jnp.int32), jnp.int32(0))
        state = lane.learner.init(make_world(program, lane, source, carry, jnp.int32(0), lane.stream.key))
        # Copies of a fixed dtype: the carry is donated, and must keep its type from segment to segment.
        return carry._replace(state=jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state))

    return over_lanes(one)(lanes)


@compiled(COMPILER_OPTIONS, static_argnums=0, donate_argnums=3)
def train_segment(
    program: Program, lanes: Lane, source: Source, carry: Carry, first: Array, stop: Array
) -> tuple[Carry, dict[str, Array]]:
    """Runs each lane's steps from `first` to `stop`, and gives their online scores and cost [lane, step].

    Lanes are aligned at their last step, so those that end a task there do so together. The segment
    is cut into stretches in which no lane starts, pauses or meets a boundary. Within a stretch every
    lane steps, with no mask; after it, the lanes that should have waited get their old state back.
    """
    form, length = lanes.stream.form, program.segment_steps
    ahead, carry = over_lanes(functools.partial(_look_ahead, length, source))(lanes, carry, first, stop)
    moving = ahead.due & ahead.draw.real.any(-1)
    wants_boundaries = "boundaries" in lanes.learner.requirements(lanes.train)
    breaks = (moving != jnp.roll(moving, -1, axis=1)) | (ahead.boundary & wants_boundaries)
    breaks = breaks.any(0).at[-1].set(True)

    def at(place: Array) -> Ahead:
        return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, place, 1, keepdims=False), ahead)

    def rows_at(place: Array) -> Array | None:
        return source.rows(at(place).draw.handles.example)

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        _, place, carry, notes, rows = loop
        carry, own = over_lanes(functools.partial(_step, program, source))(lanes, carry, at(place), rows)
        notes = jax.tree.map(
            lambda log, own: lax.dynamic_update_index_in_dim(log, own.astype(log.dtype), place, 1), notes, own
        )
        # Fetched a step early, rows are a plain copy whose cache misses overlap. Fused with their
        # conversion to floats, they would wait for memory one by one.
        return ~breaks[place], place + 1, carry, notes, rows_at(place + 1)

    def end_tasks(carry: Carry, spent: Array, place: Array) -> tuple[Carry, Array]:
        now = at(place)
        ended, cost = over_lanes(functools.partial(_end_task, program, source))(lanes, carry, now)
        return _choose(now.boundary, ended, carry), spent.at[:, place].set(cost)

    def stretch(loop: tuple[Array, Carry, Notes, Array]) -> tuple[Array, Carry, Notes, Array]:
        begin, before, notes, spent = loop
        _, end, carry, notes, _ = lax.while_loop(
            lambda loop: loop[0], step, (jnp.bool(True), begin, before, notes, rows_at(begin))
        )
        carry = _choose(moving[:, begin], carry, before)
        if wants_boundaries:
            fires = ahead.boundary[:, end - 1].any()
            carry, spent = lax.cond(fires, end_tasks, lambda *same: same[:2], carry, spent, end - 1)
        return end, carry, notes, spent

    free = jnp.zeros((*moving.shape, len(COUNTS)), jnp.float32)
    alarms = None if lanes.learner.alarmed(carry.state) is None else jnp.zeros_like(moving)
    notes = Notes(jnp.zeros((*ahead.draw.real.shape, form.problem.outputs), jnp.float32), free, alarms)
    begin = length - (stop - first).max()
    _, carry, notes, spent = lax.while_loop(
        lambda loop: loop[0] < length, stretch, (begin, carry, notes, free)
    )
    scores = over_lanes(functools.partial(_online_scores, source))(lanes, carry, ahead, notes.logits)
    if notes.alarm is not None:
        scores["alarm"] = notes.alarm & moving
    cost = jnp.where(moving[..., None], notes.cost, 0) + jnp.where(ahead.boundary[..., None], spent, 0)
    return carry, scores | dict(zip(COUNTS, jnp.unstack(cost, axis=-1), strict=True))


def over_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap`, except that a single lane runs unbatched, which is faster."""

    def mapped(lanes: Any, *arguments: Any) -> Any:
        if len(jax.tree.leaves(lanes)[0]) > 1:
            return jax.vmap(function)(lanes, *arguments)
        result = function(*jax.tree.map(lambda leaf: leaf[0], (lanes, *arguments)))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

    return mapped


@jax.named_scope("draw")
def _look_ahead(
    length: int, source: Source, lane: Lane, carry: Carry, first: Array, stop: Array
) -> tuple[Ahead, Carry]:
    stream, visits = lane.stream, lane.stream.schedule.visits
    batch_size = stream.form.problem.batch_size
    step = stop - length + jnp.arange(length, dtype=jnp.int32)
    due = step >= first
    visit = stream.visit_at(step)
    slots = step[:, None] * batch_size + jnp.arange(batch_size, dtype=jnp.int32)
    draw = stream.draw(slots, due[:, None], source.order)
    if not stream.form.problem.regression:
        labels = Reader(source, stream, None).labels(jax.tree.map(jnp.ravel, draw.handles))
        shown = jnp.where(draw.real, step[:, None], NEVER).ravel()
        carry = carry._replace(first_seen=carry.first_seen.at[labels].min(shown))
    key = derive(stream.key, "step", visit, step - visits.start[visit])
    return Ahead(step, key, draw, due, due & visits.signal[visit] & (step + 1 == visits.stop[visit])), carry


@jax.named_scope("step")
def _step(
    program: Program, source: Source, lane: Lane, carry: Carry, now: Ahead, rows: Array | None
) -> tuple[Carry, Notes]:
    handles, real, _, fresh = now.draw
    if carry.scaler is not None:
        carry = carry._replace(
            scaler=carry.scaler.updated(Reader(source, lane.stream, None, rows).raw(handles.example), fresh)
        )
    reader = Reader(source, lane.stream, carry.scaler, rows)
    world = make_world(program, lane, source, carry, now.step, now.key)
    arrival = Arrival(reader.batch(handles, real), reader.test_inputs(handles, real), handles, fresh)
    (state, predicted), cost = metered(lambda: lane.learner.step(carry.state, arrival, world))
    if predicted is None:
        predicted = lane.learner.predictor(carry.state, world)(arrival.as_at_test)
    return carry._replace(state=state), Notes(predicted, cost, lane.learner.alarmed(state))


@jax.named_scope("end_task")
def _end_task(program: Program, source: Source, lane: Lane, carry: Carry, now: Ahead) -> tuple[Carry, Array]:
    stream, done = lane.stream, now.step + 1
    first = carry.last_boundary * stream.form.problem.batch_size
    stop = jnp.where(now.boundary, stream.schedule.visits.novel_stop[stream.visit_at(now.step)], first)
    past = PresentedRows(Reader(source, stream, carry.scaler), first, stop, program.fold_rows)
    world = make_world(program, lane, source, carry, done, derive(now.key, "boundary"))
    state, cost = metered(lambda: lane.learner.end_task(carry.state, past, world))
    return carry._replace(state=state, last_boundary=done), cost


@dataclass(frozen=True)
class PresentedRows:
    """A stretch of the stream, drawn again: exactly what was presented, with nothing stored for it."""

    reader: Reader
    first: Array
    stop: Array
    most_rows: int

    def fold(self, visit: Callable[[Carried, Batch], Carried], start: Carried, rows: int = 256) -> Carried:
        rows = min(rows, self.most_rows)

        def block(number: Array, carried: Carried) -> Carried:
            slots = self.first + number * rows + jnp.arange(rows, dtype=jnp.int32)
            draw = self.reader.stream.draw(slots, slots < self.stop, self.reader.source.order)
            return visit(carried, uncounted(self.reader.batch)(draw.handles, draw.novel))

        return lax.fori_loop(0, -((self.first - self.stop) // rows), block, start)

    def sample(self, rows: int, key: Array) -> tuple[Handles, Array]:
        dataset, size = self.reader.source.y, self.stop - self.first
        # A lap has at most the dataset's rows, and the padding of its last batch.
        most = rows if dataset is None else len(dataset) + self.reader.stream.form.problem.batch_size
        place = jnp.arange(min(rows, most), dtype=jnp.int32)
        slots = self.first + shuffled(key, jnp.where(place < size, place, 0), jnp.maximum(size, 1))
        draw = self.reader.stream.draw(slots, place < size, self.reader.source.order)
        return draw.handles, draw.fresh


@jax.named_scope("score")
def _online_scores(source: Source, lane: Lane, carry: Carry, ahead: Ahead, logits: Array) -> dict[str, Array]:
    reader = Reader(source, lane.stream, None)

    def one_step(now: Ahead, logits: Array) -> dict[str, Array]:
        scores = score_rows(reader, now.draw.handles, logits, carry.first_seen < now.step)
        counted = now.draw.novel
        return {
            name: jnp.where(counted, values, 0).sum() for name, values in (scores | {"rows": counted}).items()
        }

    return jax.vmap(one_step)(ahead, logits)


def _choose(flags: Array, chosen: Carry, other: Carry) -> Carry:
    """Lane by lane."""
    return jax.tree.map(lambda a, b: jnp.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)
