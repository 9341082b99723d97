"""The quadratic penalty that regularisers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.models.weights import Params


class Anchor(NamedTuple):
    """½ Σ importance × (θ − centre)²."""

    importance: Params
    centre: Params

    @classmethod
    def loose(cls, params: Params) -> "Anchor":
        return cls(jax.tree.map(jnp.zeros_like, params), params)

    def penalty(self, params: Params) -> Array:
        terms = jax.tree.map(lambda f, centre, p: (f * jnp.square(p - centre)).sum(), *self, params)
        return jax.tree.reduce(jnp.add, terms) / 2

    def plus(self, other: "Anchor") -> "Anchor":
        """The sum of two quadratics is one quadratic and a constant, so the state does not grow."""
        total = jax.tree.map(jnp.add, self.importance, other.importance)

        def centre(old: Array, weight: Array, new: Array, total: Array) -> Array:
            return old + weight / jnp.where(total > 0, total, 1) * (new - old)

        return Anchor(total, jax.tree.map(centre, self.centre, *other, total))

    def moved(self, other: "Anchor", decay: float) -> "Anchor":
        """Centred on `other` alone, with the old importance decayed and added."""
        total = jax.tree.map(lambda old, new: decay * old + new, self.importance, other.importance)
        return Anchor(total, other.centre)
