"""The test programs: one row of the matrix for every lane."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.engine.lane import Carry, Lane, Program, make_world
from jaxcl.engine.scores import score_rows
from jaxcl.engine.training import over_lanes, start
from jaxcl.learners.learner import Predictor
from jaxcl.streams.reader import Reader, Source
from jaxcl.streams.scaler import Scaler
from jaxcl.streams.stream import Handles, Stream

PRIMING_ROWS = 256


@functools.partial(jax.jit, static_argnums=0)
def freeze(
    program: Program, lanes: Lane, source: Source, carry: Carry, step: Array
) -> tuple[Predictor, Array]:
    """Each lane's predictor, and whether all its numbers are finite."""

    def one(lane: Lane, carry: Carry, step: Array) -> tuple[Predictor, Array]:
        predictor = lane.learner.predictor(
            carry.state, make_world(program, lane, source, carry, step, lane.stream.key)
        )
        return predictor, jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(predictor)]).all()

    return over_lanes(one)(lanes, carry, step)


@functools.partial(jax.jit, static_argnums=0)
def score_contexts(
    program: Program, streams: Stream, source: Source, predictors: Predictor, carry: Carry, step: Array
) -> dict[str, Array]:
    """The sums of the scores on each context's test set, [lane, context].

    It gets no learner and no state, so it cannot alter training, and most methods share its program.
    """
    rows = program.test_block

    def one(stream: Stream, predictor: Predictor, carry: Carry, step: Array) -> dict[str, Array]:
        reader = Reader(source, stream, carry.scaler and _primed(carry.scaler, stream, source, step))
        latest_context = stream.schedule.visits.context[stream.visit_at(step - 1)]
        latest_moment = stream.moment_at(jnp.maximum(step * stream.form.problem.batch_size - 1, 0))

        def block_sums(context: Array, number: Any) -> dict[str, Array]:
            handles, real = stream.test_rows(
                context, number * rows + jnp.arange(rows, dtype=jnp.int32), source.order
            )
            logits = predictor(reader.test_inputs(handles, real))
            latest = Handles(handles.example, latest_context, latest_moment)
            scores = score_rows(reader, handles, logits, carry.first_seen < step, latest)
            return {name: jnp.where(real, values, 0).sum() for name, values in scores.items()}

        def context_sums(context: Array) -> dict[str, Array]:
            def add_block(number: Array, sums: dict[str, Array]) -> dict[str, Array]:
                return jax.tree.map(jnp.add, sums, sums_of(context, number))

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sums_of, context, context))
            return lax.fori_loop(0, -(-stream.contexts.test.sizes[context] // rows), add_block, zeros)

        sums_of = jax.jit(block_sums)
        return lax.map(context_sums, jnp.arange(len(stream.contexts.labels), dtype=jnp.int32))

    return over_lanes(one)(streams, predictors, carry, step)


@functools.partial(jax.jit, static_argnums=0)
def start_and_predict(program: Program, lanes: Lane, source: Source) -> tuple[Carry, Array]:
    """The lanes' first carry and their logits for one row. Only traced, to learn the shapes."""

    def predict(stream: Stream, predictor: Predictor) -> Array:
        handles, real = stream.test_rows(jnp.int32(0), jnp.zeros(1, jnp.int32), source.order)
        return predictor(Reader(source, stream, None).test_inputs(handles, real))

    carry = start(program, lanes, source)
    predictors, _ = freeze(program, lanes, source, carry, carry.last_boundary)
    return carry, over_lanes(predict)(lanes.stream, predictors)


def _primed(scaler: Scaler, stream: Stream, source: Source, step: Array) -> Scaler:
    """Before training a scaler is empty and would blank every input, so that test borrows the first rows."""
    slots = jnp.arange(PRIMING_ROWS, dtype=jnp.int32)
    in_stream = slots < stream.schedule.visits.stop[-1] * stream.form.problem.batch_size
    draw = stream.draw(slots, in_stream & (step == 0), source.order)
    return scaler.updated(Reader(source, stream, None).raw(draw.handles.example), draw.fresh)
