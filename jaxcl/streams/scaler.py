"""Standardisation by the rows presented so far, so that it never looks ahead."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# A spread this small beside the mean is rounding error, and the feature counts as constant.
CONSTANT_BELOW = 1e-6


class Scaler(NamedTuple):
    """Running moments of each feature. A missing value counts for nothing and becomes the mean."""

    known: Array
    mean: Array
    squares: Array

    @classmethod
    def empty(cls, features: int) -> "Scaler":
        return cls(
            jnp.zeros(features, jnp.int32), jnp.zeros(features, jnp.float32), jnp.zeros(features, jnp.float32)
        )

    def updated(self, x: Array, counted: Array) -> "Scaler":
        """Welford's update for a batch."""
        present = counted[:, None] & ~jnp.isnan(x)
        count = self.known + present.sum(0, dtype=jnp.int32)
        mean = self.mean + jnp.where(present, x - self.mean, 0).sum(0) / jnp.maximum(count, 1)
        # Both terms are sums of squares, so a large mean cannot cancel the variance.
        of_new_rows = jnp.where(present, jnp.square(x - mean), 0).sum(0)
        squares = self.known * jnp.square(mean - self.mean) + of_new_rows
        return Scaler(count, mean, self.squares + squares)

    def __call__(self, x: Array) -> Array:
        deviation = jnp.sqrt(self.squares / jnp.maximum(self.known, 1))
        varies = deviation > CONSTANT_BELOW * jnp.abs(self.mean)
        return jnp.where(varies & ~jnp.isnan(x), (x - self.mean) / jnp.where(varies, deviation, 1), 0)
