"""A strategy that lives outside the package: synaptic intelligence (Zenke et al. 2017)."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxcl


class PathIntegral(jaxcl.Strategy):
    """Anchors each weight by how much it lowered the loss on its way through earlier tasks."""

    strength: float = 1.0
    damping: float = 0.1

    def init(self, view: jaxcl.View) -> Any:
        return jaxcl.Anchor.loose(view.params), jax.tree.map(jnp.zeros_like, view.params)

    def penalty(self, state: Any, params: Any) -> jax.Array:
        return self.strength * state[0].penalty(params)

    def after_step(self, state: Any, view: jaxcl.View, gradients: Any, update: Any) -> Any:
        anchor, credit = state
        return anchor, jax.tree.map(lambda sum_, g, change: sum_ - g * change, credit, gradients, update)

    def end_task(self, state: Any, view: jaxcl.View, past: jaxcl.Past) -> Any:
        anchor, credit = state
        moved = jax.tree.map(jnp.subtract, view.params, anchor.centre)
        importance = jax.tree.map(lambda c, d: jnp.maximum(c, 0) / (d**2 + self.damping), credit, moved)
        return anchor.moved(jaxcl.Anchor(importance, view.params), 1.0), jax.tree.map(jnp.zeros_like, credit)
