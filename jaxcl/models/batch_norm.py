"""BatchNorm whose sums are matmuls, since XLA's own sums over the leading axes are slow on a CPU."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

# Flax's own momentum of 0.99 lags badly on short tasks.
MOMENTUM, EPSILON = 0.9, 1e-5


class BatchNorm(nnx.Module):
    """`nnx.BatchNorm` for [rows, height, width, channels], with a mask that is the same all over a row."""

    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.ones(channels, "float32"))
        self.bias = nnx.Param(jnp.zeros(channels, "float32"))
        self.mean = nnx.BatchStat(jnp.zeros(channels, "float32"))
        self.var = nnx.BatchStat(jnp.ones(channels, "float32"))
        self.use_running_average = False

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if self.use_running_average:
            factor = self.scale[...] * lax.rsqrt(self.var[...] + EPSILON)
            return (x - self.mean[...]) * factor + self.bias[...]
        rows, height, width, channels = x.shape
        real = jnp.ones(rows, bool) if mask is None else mask[:, 0, 0, 0]
        lines, counted = x.reshape(rows * height, -1), real.repeat(height).astype(x.dtype)[:, None]

        def average(values: Array) -> Array:
            sums = jnp.matmul(counted.T, values, precision="highest")
            return sums.reshape(width, channels).sum(0) / (counted.sum() * width)

        def spread(values: Array) -> Array:
            # As a product, its gradient is a matmul too.
            return jnp.matmul(counted, jnp.tile(values, width)[None], precision="highest")

        mean = average(lines)
        var = jnp.maximum(average(lines * lines) - mean * mean, 0)
        self.mean[...] = MOMENTUM * self.mean[...] + (1 - MOMENTUM) * mean
        self.var[...] = MOMENTUM * self.var[...] + (1 - MOMENTUM) * var
        factor = self.scale[...] * lax.rsqrt(var + EPSILON)
        return (lines * spread(factor) + spread(self.bias[...] - mean * factor)).reshape(x.shape)
