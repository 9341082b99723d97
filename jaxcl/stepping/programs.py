"""A learner's four calls, compiled for one that has no stream."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.batch import Batch, Inputs, Problem
from jaxcl.control import compiled, firm
from jaxcl.learners.held import HeldRows
from jaxcl.learners.learner import Arrival, Learner, State, World, predict_and_step
from jaxcl.learners.train import Train
from jaxcl.models import Model
from jaxcl.randomness import derive


class Clock(NamedTuple):
    key: Any
    step: Any
    boundaries: Any
    last_boundary: Any
    seen: Any


def _fetch(rows: Batch, real: Array) -> Batch:
    """With no dataset to index, a row is its own handle."""
    x, y = jnp.where(real.reshape(-1, *[1] * (rows.x.ndim - 1)), rows.x, 0), jnp.where(real, rows.y, 0)
    return replace(rows, x=x, y=y, weight=real.astype(jnp.float32), replayed=jnp.ones(real.shape, bool))


def _in_world(function: Any) -> Any:
    """Compiles a function of (learner, world, clock, ...), making the world from plain arguments."""

    @compiled(static_argnums=(0, 1, 2))
    def in_world(
        owner: object,
        problem: Problem,
        model: Model,
        learner: Learner,
        train: Train,
        clock: Clock,
        handle: Batch,
        *arguments: Any,
    ) -> Any:
        clock, arguments = jax.tree.map(jnp.asarray, (clock, arguments))
        world = World(
            problem, model, train, clock.step, clock.boundaries, clock.seen, clock.key, handle, _fetch
        )
        return function(learner, world, clock, *arguments)

    return in_world


@_in_world
def init(learner: Learner, world: World, clock: Clock) -> State:
    return firm(learner.init(world))


@_in_world
def step(
    learner: Learner, world: World, clock: Clock, state: State, batch: Batch, fresh: Array
) -> tuple[State, Clock, Array]:
    world = replace(world, key=derive(clock.key, "step", clock.boundaries, clock.step - clock.last_boundary))
    arrival = Arrival(batch, Inputs(batch.x, batch.task, batch.outputs), batch, (batch.weight > 0) & fresh)
    after, logits = predict_and_step(learner, state, arrival, world)
    return after, clock._replace(step=clock.step + 1, seen=world.seen_after(batch)), logits


@_in_world
def end_task(learner: Learner, world: World, clock: Clock, state: State, rows: Batch, count: Array) -> State:
    key = derive(clock.key, "step", clock.boundaries - 1, clock.step - 1 - clock.last_boundary, "boundary")
    return learner.end_task(state, HeldRows(rows, rows.weight > 0, count, _fetch), replace(world, key=key))


@_in_world
def predict(learner: Learner, world: World, clock: Clock, state: State, inputs: Inputs) -> Array:
    return learner.predictor(state, world)(inputs)
