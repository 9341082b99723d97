"""The multilayer perceptron."""

import itertools
import math

import jax
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from jaxcl.models.dense import Dense
from jaxcl.models.network import Model


class MLP(Model):
    """Dense ReLU layers on flattened inputs, with Xavier-uniform weights and zero biases."""

    hidden: tuple[PositiveInt, ...] = (100, 100)
    """The widths of the hidden layers; [] is a linear model."""

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        return DenseLayers([math.prod(input_shape), *self.hidden, outputs], rngs)


class DenseLayers(nnx.Module):
    def __init__(self, widths: list[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([Dense(n, m, rngs) for n, m in itertools.pairwise(widths)])

    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for depth, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if depth else x)
        return x
