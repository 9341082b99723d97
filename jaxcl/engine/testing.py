"""The test programs: rows of the matrix for every lane."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Inputs
from jaxcl.control import compiled
from jaxcl.engine.lane import Carry, Lane, Program, make_world
from jaxcl.engine.scores import score_rows
from jaxcl.engine.training import over_lanes, start
from jaxcl.learners.learner import Predictor
from jaxcl.streams.reader import Reader, Source
from jaxcl.streams.scaler import Scaler
from jaxcl.streams.stream import Handles, Stream

PRIMING_ROWS = 256


class Frozen(NamedTuple):
    """All that a test may know of a lane at one moment."""

    predictor: Predictor
    scaler: Scaler | None
    seen: Array
    step: Array


@compiled(static_argnums=0)
def freeze(program: Program, lanes: Lane, source: Source, carry: Carry, step: Array) -> tuple[Frozen, Array]:
    """Each lane as it stands, and whether all its predictor's numbers are finite."""

    def one(lane: Lane, carry: Carry, step: Array) -> tuple[Frozen, Array]:
        world = make_world(program, lane, source, carry, step, lane.stream.key)
        predictor = lane.learner.predictor(carry.state, world)
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(predictor)]).all()
        # Copies, since the carry will be donated.
        return jax.tree.map(jnp.copy, Frozen(predictor, carry.scaler, world.seen, step)), finite

    return over_lanes(one)(lanes, carry, step)


@compiled(static_argnums=0)
def score_contexts(
    program: Program, streams: Stream, source: Source, moments: Sequence[Frozen], count: Array
) -> dict[str, Array]:
    """The sums of the scores on each test set at the first `count` moments, [lane, context, moment].

    The moments share each block of inputs, and must have the same scaler. It gets no learner and no
    state, so it cannot alter training, and most methods share its program.
    """
    rows = program.test_block

    def one(stream: Stream, moments: Sequence[Frozen]) -> dict[str, Array]:
        first, stacked = moments[0], jax.tree.map(lambda *leaves: jnp.stack(leaves), *moments)
        reader = Reader(source, stream, first.scaler and _primed(first.scaler, stream, source, first.step))

        @jax.jit
        def sums_at(now: Frozen, inputs: Inputs, handles: Handles, real: Array) -> dict[str, Array]:
            latest = Handles(
                handles.example,
                stream.schedule.visits.context[stream.visit_at(now.step - 1)],
                stream.moment_at(jnp.maximum(now.step * stream.form.problem.batch_size - 1, 0)),
            )
            scores = score_rows(reader, handles, now.predictor(inputs), now.seen, latest)
            return {name: jnp.where(real, values, 0).sum() for name, values in scores.items()}

        @jax.jit
        def block(context: Array, number: Array) -> tuple[Inputs, Handles, Array]:
            places = number * rows + jnp.arange(rows, dtype=jnp.int32)
            handles, real = stream.test_rows(context, places, source.order)
            return reader.test_inputs(handles, real), handles, real

        def context_sums(context: Array) -> dict[str, Array]:
            def add_block(number: Array, totals: dict[str, Array]) -> dict[str, Array]:
                own = block(context, number)

                def add_moment(at: Any, totals: dict[str, Array]) -> dict[str, Array]:
                    sums = sums_at(jax.tree.map(lambda leaf: leaf[at], stacked), *own)
                    return jax.tree.map(lambda total, each: total.at[at].add(each), totals, sums)

                return lax.fori_loop(0, count, add_moment, totals) if moments[1:] else add_moment(0, totals)

            shapes = jax.eval_shape(lambda: sums_at(first, *block(context, context)))
            zeros = jax.tree.map(lambda each: jnp.zeros(len(moments), each.dtype), shapes)
            return lax.fori_loop(0, -(-stream.contexts.test.sizes[context] // rows), add_block, zeros)

        return lax.map(context_sums, jnp.arange(len(stream.contexts.labels), dtype=jnp.int32))

    return over_lanes(one)(streams, moments)


@compiled(static_argnums=0)
def start_and_predict(program: Program, lanes: Lane, source: Source) -> tuple[Carry, Array]:
    """The lanes' first carry and their logits for one row. Only traced, to learn the shapes."""

    def predict(stream: Stream, predictor: Predictor) -> Array:
        handles, real = stream.test_rows(jnp.int32(0), jnp.zeros(1, jnp.int32), source.order)
        return predictor(Reader(source, stream, None).test_inputs(handles, real))

    carry = start.__wrapped__(program, lanes, source)
    frozen, _ = freeze.__wrapped__(program, lanes, source, carry, carry.last_boundary)
    return carry, over_lanes(predict)(lanes.stream, frozen.predictor)


def _primed(scaler: Scaler, stream: Stream, source: Source, step: Array) -> Scaler:
    """Before training a scaler is empty and would blank every input, so that test borrows the first rows."""
    slots = jnp.arange(PRIMING_ROWS, dtype=jnp.int32)
    in_stream = slots < stream.schedule.visits.stop[-1] * stream.form.problem.batch_size
    draw = stream.draw(slots, in_stream & (step == 0), source.order)
    return scaler.updated(Reader(source, stream, None).raw(draw.handles.example), draw.fresh)
