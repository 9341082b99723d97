"""A dense layer laid out for speed."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


class Dense(nnx.Module):
    """`nnx.Linear` with Xavier-uniform weights, stored as [outputs, inputs].

    In this layout XLA's CPU kernel for the weight gradient repacks the narrow operand, not the wide one.
    """

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(
            nnx.initializers.xavier_uniform()(rngs.params(), (outputs, inputs), jnp.float32)
        )
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.dot_general = lax.dot_general

    def __call__(self, x: Array) -> Array:
        return self.dot_general(x, self.kernel[...], (((x.ndim - 1,), (1,)), ((), ()))) + self.bias[...]


# For each kind of dense layer, the axis of its kernel that runs over outputs.
OUTPUT_AXIS: dict[type, int] = {nnx.Linear: 1, Dense: 0}
