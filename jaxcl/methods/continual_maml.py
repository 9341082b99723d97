"""Continual-MAML."""

from dataclasses import replace
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxcl.control import choose, differentiable, differentiating, only_if
from jaxcl.learners.classifier import Classifier
from jaxcl.learners.gradient import GradientLearner, GradientState
from jaxcl.learners.learner import Arrival, Learner, Need, Past, World, predict_and_step
from jaxcl.learners.memory import MAX_CAPACITY, Reservoir, Stored
from jaxcl.learners.train import Train
from jaxcl.models.weights import Params
from jaxcl.randomness import derive


class FastAndSlow(NamedTuple):
    fast: GradientState
    slow: GradientState
    buffer: Stored
    """Of the rows since the last switch."""
    switched: Array


class ContinualMAML(Learner):
    """Fine-tunes fast weights θ, and returns to slow weights φ when it detects a switch.

    A switch is a batch on which L(θ) − L(φ after one step) > threshold. Then φ takes a MAML step on the
    context that ended: φ ← φ − slow_rate × (1 − exp(−modulation × ℓ)) ∇ℓ, with ℓ the loss on some buffered
    rows after one step on others. Caccia et al. 2020, "Online fast adaptation and knowledge accumulation".
    """

    threshold: float = 1.0
    """γ."""
    slow_rate: NonNegativeFloat = 0.01
    modulation: PositiveFloat = 1.0
    """λ: the lower, the less φ learns from contexts that it adapts to well already."""
    buffer: Annotated[int, Field(gt=1, le=MAX_CAPACITY)] = 100
    """How many rows since the last switch are kept."""

    def requirements(self, train: Train) -> dict[Need, str]:
        return GradientLearner().requirements(train)

    def init(self, world: World) -> FastAndSlow:
        start = GradientLearner().init(world)
        return FastAndSlow(start, start, self._empty_buffer(world), jnp.bool(False))

    def step(self, state: FastAndSlow, arrival: Arrival, world: World) -> tuple[FastAndSlow, Array]:
        def restarted(state: FastAndSlow) -> FastAndSlow:
            slow = self._consolidated(state, world)
            return FastAndSlow(
                _adapted(slow, arrival, world), slow, self._empty_buffer(world), state.switched
            )

        rows, slow = arrival.batch, state.slow._replace(statistics=state.fast.statistics)
        fast, logits = predict_and_step(GradientLearner(), state.fast, arrival, world)
        trial = _adapted(slow, arrival, world)
        gain = rows.mean(rows.losses(logits)) - _loss(trial, arrival, world)
        state = FastAndSlow(fast, slow, state.buffer, (gain > self.threshold) & (state.buffer.filled > 0))
        if differentiating():
            # Meta-training is what moves φ then.
            state = state._replace(fast=choose(state.switched, trial, fast))
        else:
            state = only_if(state.switched, restarted, state)
        offered = replace(arrival, fresh=rows.weight > 0)
        buffer = self._reservoir.offer(state.buffer, offered, derive(world.key, "offer"))
        return state._replace(buffer=buffer), logits

    def end_task(self, state: FastAndSlow, past: Past, world: World) -> FastAndSlow:
        return state._replace(fast=GradientLearner().end_task(state.fast, past, world))

    def predictor(self, state: FastAndSlow, world: World) -> Classifier:
        return GradientLearner().predictor(state.fast, world)

    def alarmed(self, state: FastAndSlow) -> Array:
        return state.switched

    @property
    def _reservoir(self) -> Reservoir:
        return Reservoir(capacity=self.buffer)

    def _empty_buffer(self, world: World) -> Stored:
        return self._reservoir.init(world.handle, world.problem)

    def _consolidated(self, state: FastAndSlow, world: World) -> GradientState:
        key, rows = derive(world.key, "consolidate"), 2 * world.problem.batch_size
        drawn = self._reservoir.draw(state.buffer, rows, key)

        def half(first: int) -> Arrival:
            handles, real = jax.tree.map(lambda leaf: leaf[first::2], drawn)
            batch = world.fetch(handles, real)
            return Arrival(batch, batch, handles, real)

        def outer_loss(params: Params) -> Array:
            return _loss(_adapted(state.slow._replace(params=params), half(0), world), half(1), world)

        with differentiable("second"):
            loss, slope = jax.value_and_grad(outer_loss)(state.slow.params)
        rate = self.slow_rate * -jnp.expm1(-self.modulation * jnp.maximum(loss, 0))
        return state.slow._replace(params=jax.tree.map(lambda p, g: p - rate * g, state.slow.params, slope))


def _adapted(state: GradientState, arrival: Arrival, world: World) -> GradientState:
    return GradientLearner().step(state, arrival, world)[0]


def _loss(state: GradientState, arrival: Arrival, world: World) -> Array:
    return arrival.batch.mean(
        arrival.batch.losses(GradientLearner().predictor(state, world)(arrival.as_at_test))
    )
