"""The multilayer perceptron."""

import itertools
import math
from typing import Annotated

import jax
from flax import nnx
from jax import Array
from pydantic import Field, PositiveInt

from jaxcl.errors import InputError
from jaxcl.models.dense import Dense, Init
from jaxcl.models.model import Model


class MLP(Model):
    """Dense ReLU layers on flattened inputs."""

    hidden: tuple[PositiveInt, ...] = (100, 100)
    """The widths of the hidden layers; [] is a linear model."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of hidden units dropped in training."""
    layer_norm: bool = False
    """Whether each hidden layer is normalised before its ReLU."""
    init: Init = "xavier"
    """Uniform weights: Xavier's or He's with zero biases, or PyTorch's default of ±1/√fan-in for both."""

    def check(self) -> None:
        if not self.hidden and (self.dropout or self.layer_norm):
            raise InputError("dropout and layer_norm act on hidden layers, and there are none. Remove them.")

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        widths = [math.prod(input_shape), *self.hidden, outputs]
        return DenseLayers(widths, rngs, self.init, self.dropout, layer_norm=self.layer_norm)


class DenseLayers(nnx.Module):
    def __init__(
        self,
        widths: list[int],
        rngs: nnx.Rngs,
        init: Init = "xavier",
        dropout: float = 0.0,
        *,
        layer_norm: bool = False,
    ) -> None:
        self.layers = nnx.List([Dense(n, m, rngs, init) for n, m in itertools.pairwise(widths)])
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for width in widths[1:-1] if layer_norm])
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None

    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for depth, layer in enumerate(self.layers[:-1]):
            x = jax.nn.relu(self.norms[depth](layer(x)) if self.norms else layer(x))
            x = self.dropout(x) if self.dropout else x
        return self.layers[-1](x)
