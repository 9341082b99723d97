"""The reduced ResNet-18."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from jaxcl.errors import InputError
from jaxcl.models.batch_norm import BatchNorm
from jaxcl.models.dense import Dense
from jaxcl.models.model import Model

Norm = Callable[[int], nnx.Module]


class ResNet18(Model):
    """ResNet-18 for small images, with the 20 base channels of Lopez-Paz and Ranzato 2017."""

    width: PositiveInt = 20
    """The channels of the first stage, which double three times; 64 is the full network."""
    norm: Literal["batch", "group"] = "batch"
    groups: PositiveInt = 4
    """For group normalisation."""

    def check(self) -> None:
        if self.norm == "batch" and "groups" in self.model_fields_set:
            raise InputError('groups belongs to norm = "group". Set that, or remove groups.')
        if self.norm == "group" and self.width % self.groups:
            raise InputError(f"groups ({self.groups}) must divide width ({self.width}).")

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        if len(input_shape) not in (2, 3):
            raise InputError(f"resnet18 needs images, and these inputs have shape {list(input_shape)}.")
        group = functools.partial(nnx.GroupNorm, num_groups=self.groups, epsilon=1e-5, rngs=rngs)
        channels = input_shape[2] if len(input_shape) == 3 else 1
        return Stages(channels, self.width, outputs, BatchNorm if self.norm == "batch" else group, rngs)


class NormalisedConv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, norm: Norm, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = norm(outputs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.first = NormalisedConv(inputs, outputs, 3, stride, norm, rngs)
        self.second = NormalisedConv(outputs, outputs, 3, 1, norm, rngs)
        self.shortcut = NormalisedConv(inputs, outputs, 1, stride, norm, rngs) if stride > 1 else None

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(
            self.second(jax.nn.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x)
        )


class Stages(nnx.Module):
    def __init__(self, channels: int, width: int, outputs: int, norm: Norm, rngs: nnx.Rngs) -> None:
        widths = [width << (block // 2) for block in range(8)]
        self.stem = NormalisedConv(channels, width, 3, 1, norm, rngs)
        self.blocks = nnx.List(
            [Block(n, m, norm, rngs) for n, m in zip([width, *widths], widths, strict=False)]
        )
        self.head = Dense(widths[-1], outputs, rngs)

    def __call__(self, x: Array) -> Array:
        x = jax.nn.relu(self.stem(x.reshape(*x.shape[:3], -1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))
