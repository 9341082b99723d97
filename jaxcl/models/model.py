"""The settings from which a model is built."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from flax import linen, nnx
from pydantic import BeforeValidator

from jaxcl.errors import InputError
from jaxcl.models.weights import read_weights
from jaxcl.options import Options

Module = nnx.Module | linen.Module


class Model(Options):
    """The settings of a model."""

    weights: Annotated[Any, BeforeValidator(read_weights)] = None
    """Weights to start from: an .npz file, or in Python a dict of arrays. The rest start at random."""

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> Module:
        """A module that maps inputs [rows, *input_shape] to logits [rows, outputs]."""
        raise NotImplementedError


class UserModel(Model):
    """A Flax module, or a function of (input_shape, outputs, rngs) that makes one."""

    make: Callable[..., Any]

    @classmethod
    def of(cls, source: Any, **options: Any) -> "UserModel":
        # A new function each time, so that no program compiled for an earlier state of it is reused.
        if isinstance(source, Module):
            make = lambda *_: nnx.clone(source) if isinstance(source, nnx.Module) else source  # noqa: E731
            return cls(make=functools.wraps(type(source), updated=())(make), **options)
        if isinstance(source, type) and issubclass(source, linen.Module):
            raise InputError(
                f"{source.__name__} is a Linen class. Give an instance, or a function that makes one."
            )
        try:
            inspect.signature(source).bind("input_shape", "outputs", "rngs")
        except TypeError:
            raise InputError(
                "A model is jaxcl.MLP(...), a Flax module, or a function of (input_shape, outputs, rngs) "
                f"that returns one; got {source!r:.80}."
            ) from None
        return cls(make=functools.wraps(source, updated=())(lambda *arguments: source(*arguments)), **options)

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> Module:
        return self.make(input_shape, outputs, rngs)
