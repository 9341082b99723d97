"""The training programs: start the lanes, then carry them through one segment of their streams at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.control import choose, compiled
from jaxcl.engine.counting import COUNTS
from jaxcl.engine.lane import Carry, Lane, Program
from jaxcl.engine.step import Ahead, Notes, end_task, first_carry, look_ahead, online_scores, take_step
from jaxcl.streams.reader import Source

# The first spares copies of the weights in every step. Other backends pass over both.
COMPILER_OPTIONS = {"xla_cpu_copy_insertion_use_region_analysis": True, "xla_cpu_prefer_vector_width": 512}


@compiled(static_argnums=0)
def start(program: Program, lanes: Lane, source: Source) -> Carry:
    return over_lanes(lambda lane: first_carry(program, lane, source, lane.learner.init))(lanes)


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
    ahead, carry = over_lanes(functools.partial(look_ahead, length, source))(lanes, carry, first, stop)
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
        carry, own = over_lanes(functools.partial(take_step, program, source))(lanes, carry, at(place), rows)
        notes = jax.tree.map(
            lambda log, own: lax.dynamic_update_index_in_dim(log, own.astype(log.dtype), place, 1), notes, own
        )
        # Fetched a step early, rows are a plain copy whose cache misses overlap. Fused with their
        # conversion to floats, they would wait for memory one by one.
        return ~breaks[place], place + 1, carry, notes, rows_at(place + 1)

    def end_tasks(carry: Carry, spent: Array, place: Array) -> tuple[Carry, Array]:
        now = at(place)
        ended, cost = over_lanes(functools.partial(end_task, program, source))(lanes, carry, now)
        return choose(now.boundary, ended, carry), spent.at[:, place].set(cost)

    def stretch(loop: tuple[Array, Carry, Notes, Array]) -> tuple[Array, Carry, Notes, Array]:
        begin, before, notes, spent = loop
        _, end, carry, notes, _ = lax.while_loop(
            lambda loop: loop[0], step, (jnp.bool(True), begin, before, notes, rows_at(begin))
        )
        carry = choose(moving[:, begin], carry, before)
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
    scores = over_lanes(functools.partial(online_scores, source))(lanes, carry, ahead, notes.logits)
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
