"""Quadratic penalties beside EWC's. They differ in how they rate a parameter's importance."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from jaxcl.learners.anchor import Anchor
from jaxcl.learners.importance import mean_gradient_size
from jaxcl.learners.learner import Past
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.view import View
from jaxcl.models.weights import Params


class L2(Strategy):
    """Adds (strength / 2) Σ (θ − θ*)², with θ* the weights at the last boundary.

    The baseline of Kirkpatrick et al. 2017.
    """

    strength: NonNegativeFloat = 0.01

    def init(self, view: View) -> Anchor:
        return Anchor(jax.tree.map(lambda _: jnp.float32(0), view.params), view.params)

    def penalty(self, state: Anchor, params: Params) -> Array:
        return self.strength * state.penalty(params)

    def end_task(self, state: Anchor, view: View, past: Past) -> Anchor:
        return Anchor(optax.tree.ones_like(state.importance), view.params)


class MAS(Strategy):
    """Adds strength × Σ Ω (θ − θ*)², where each task adds the mean of |∂‖logits‖² / ∂θ| to Ω.

    Aljundi et al. 2018, "Memory aware synapses".
    """

    strength: NonNegativeFloat = 0.01

    def init(self, view: View) -> Anchor:
        return Anchor.loose(view.params)

    def penalty(self, state: Anchor, params: Params) -> Array:
        return 2 * self.strength * state.penalty(params)

    def end_task(self, state: Anchor, view: View, past: Past) -> Anchor:
        def slope_of_squared_norm(logits: Array, *_: Any) -> Array:
            return 2 * logits

        return state.moved(
            Anchor(mean_gradient_size(view, past, slope_of_squared_norm, jnp.abs), view.params), 1.0
        )


class PathIntegral(NamedTuple):
    anchor: Anchor
    credit: Params


class SI(Strategy):
    """Adds strength × Σ Ω (θ − θ*)², where each task adds (−Σ g Δθ) / ((θ − θ*)² + damping) to Ω.

    The sum runs over the task's steps, and Ω is kept at or above 0. Zenke et al. 2017, "Continual learning
    through synaptic intelligence".
    """

    strength: NonNegativeFloat = 0.1
    """c."""
    damping: PositiveFloat = 0.1
    """ξ."""
    gradient: Literal["data", "total"] = "data"
    """Whether g leaves out the penalties, as in the paper, or is what the optimiser gets, as in Mammoth."""

    def init(self, view: View) -> PathIntegral:
        return PathIntegral(Anchor.loose(view.params), optax.tree.zeros_like(view.params))

    def penalty(self, state: PathIntegral, params: Params) -> Array:
        return 2 * self.strength * state.anchor.penalty(params)

    def after_step(self, state: PathIntegral, view: View, gradients: Params, update: Params) -> PathIntegral:
        slope = view.data_gradients if self.gradient == "data" else gradients
        return state._replace(credit=optax.tree.sub(state.credit, optax.tree.mul(slope, update)))

    def end_task(self, state: PathIntegral, view: View, past: Past) -> PathIntegral:
        def importance(old: Array, centre: Array, credit: Array, now: Array) -> Array:
            return jax.nn.relu(old + credit / (jnp.square(now - centre) + self.damping))

        anchor = Anchor(jax.tree.map(importance, *state.anchor, state.credit, view.params), view.params)
        return PathIntegral(anchor, optax.tree.zeros_like(state.credit))
