"""GDumb, which only stores the stream and learns from its memory."""

from dataclasses import replace
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field, PositiveInt

from jaxcl.learners.classifier import Classifier
from jaxcl.learners.gradient import GradientLearner, GradientState
from jaxcl.learners.learner import Arrival, Learner, Need, Past, World
from jaxcl.learners.memory import MAX_CAPACITY, ClassBalanced, Stored
from jaxcl.learners.train import Train
from jaxcl.randomness import derive, shuffled


class Fitted(NamedTuple):
    memory: Stored
    model: GradientState


class GDumb(Learner):
    """Keeps a class-balanced memory, and at each boundary trains a new model on that memory alone.

    Prabhu et al. 2020, "GDumb: a simple approach that questions our progress in continual learning".
    """

    capacity: Annotated[int, Field(gt=0, le=MAX_CAPACITY)] = 500
    """How many examples the memory holds."""
    fit_epochs: Annotated[PositiveInt, Field(le=100_000)] = 20
    """Passes over the memory at each boundary, with the settings under train."""

    def requirements(self, train: Train) -> dict[Need, str]:
        return GradientLearner().requirements(train) | {"boundaries": "GDumb", "classes": "GDumb"}

    def init(self, world: World) -> Fitted:
        return Fitted(
            ClassBalanced(capacity=self.capacity).init(world.handle, world.problem),
            GradientLearner().init(world),
        )

    def step(self, state: Fitted, arrival: Arrival, world: World) -> tuple[Fitted, None]:
        stored = ClassBalanced(capacity=self.capacity).offer(
            state.memory, arrival, derive(world.key, "offer")
        )
        return state._replace(memory=stored), None

    def end_task(self, state: Fitted, past: Past, world: World) -> Fitted:
        held, size = jnp.maximum(state.memory.filled, 1), world.problem.batch_size
        steps_per_epoch = -(-held // size)

        def train(step: Array, model: GradientState) -> GradientState:
            epoch = step // steps_per_epoch
            place = step % steps_per_epoch * size + jnp.arange(size, dtype=jnp.int32)
            real = place < held
            slots = shuffled(derive(world.key, "order", epoch), jnp.where(real, place, 0), held)
            handles = jax.tree.map(lambda leaf: leaf[slots], state.memory.handles)
            batch, now = world.fetch(handles, real), replace(world, key=derive(world.key, "fit", step))
            return GradientLearner().step(model, Arrival(batch, batch, handles, real), now)[0]

        return state._replace(
            model=lax.fori_loop(0, self.fit_epochs * steps_per_epoch, train, GradientLearner().init(world))
        )

    def predictor(self, state: Fitted, world: World) -> Classifier:
        return GradientLearner().predictor(state.model, world)
