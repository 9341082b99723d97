"""A model as pure functions of its parameters."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx
from jax import Array

from jaxcl.errors import InputError, listed
from jaxcl.models.dense import OUTPUT_AXIS
from jaxcl.options import Options

Params = Any
Path = tuple[Any, ...]


class Model(Options):
    """The settings of a model."""

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module | linen.Module:
        """A module that maps inputs [rows, *input_shape] to logits [rows, outputs]."""
        raise NotImplementedError


class UserModel(Model):
    """A Flax module, or a function of (input_shape, outputs, rngs) that makes one."""

    make: Callable[..., Any]

    @classmethod
    def of(cls, source: Any) -> "UserModel":
        # A new function each time, so that no program compiled for an earlier state of it is reused.
        if isinstance(source, nnx.Module | linen.Module):
            make = lambda *_: nnx.clone(source) if isinstance(source, nnx.Module) else source  # noqa: E731
            return cls(make=functools.wraps(type(source), updated=())(make))
        try:
            inspect.signature(source).bind("input_shape", "outputs", "rngs")
        except TypeError:
            raise InputError(
                "A model is jaxcl.MLP(...), a Flax module, or a function of (input_shape, outputs, rngs) "
                f"that returns one; got {source!r:.80}."
            ) from None
        return cls(make=functools.wraps(source, updated=())(lambda *arguments: source(*arguments)))

    def build(self, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module | linen.Module:
        return self.make(input_shape, outputs, rngs)


@dataclass(frozen=True)
class Network:
    """A model of a given size. With several heads it has `outputs` units for each task."""

    model: Model
    input_shape: tuple[int, ...]
    outputs: int
    heads: int = 1

    def init(self, key: Array) -> Params:
        """The initial parameters. Every head starts as a copy of what a single one would be."""
        single = _initialise(self.model, self.input_shape, self.outputs, key)[1]
        if self.heads == 1:
            return single

        def tile(leaf: Array, axis: int) -> Array:
            return leaf if axis < 0 else jnp.concatenate([leaf] * self.heads, axis)

        return jax.tree.map(tile, single, self.output_axes())

    def __call__(self, params: Params, x: Array, task: Array | None = None) -> Array:
        """Logits [rows, outputs], from each row's own head."""
        structure = self._abstract()[0]
        try:
            is_linen = isinstance(structure, linen.Module)
            units = structure.apply({"params": params}, x) if is_linen else nnx.merge(structure, params)(x)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model fails on inputs of shape {list(x.shape)}, rows first: {error}"
            ) from error
        return self._own_head(units, task)

    def probe(
        self, params: Params, x: Array, task: Array | None, shifts: dict[Path, Array]
    ) -> tuple[Array, dict[Path, list[Array]]]:
        """Logits with `shifts` added to the outputs of dense layers, and what those layers were fed."""
        structure = self._abstract()[0]
        if isinstance(structure, linen.Module):
            return self(params, x, task), {}
        module = nnx.merge(structure, params)
        fed: dict[Path, list[Array]] = {}

        def tap(path: Path, inputs: Array, *arguments: Any, **settings: Any) -> Array:
            fed.setdefault(path, []).append(inputs)
            return jax.lax.dot_general(inputs, *arguments, **settings) + shifts.get(path, 0)

        for path, layer in _dense_layers(module).items():
            layer.dot_general = functools.partial(tap, path)
        return self._own_head(module(x), task), fed

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def dense_kernels(self) -> dict[Path, int]:
        """The kernels whose gradient for one example is a single outer product, each with its output axis.

        A kernel that is shared, or applied to several positions of an example, is not among them.
        """
        structure, shapes = self._abstract()
        if isinstance(structure, linen.Module):
            return {}
        row, task = (
            jax.ShapeDtypeStruct((1, *self.input_shape), "float32"),
            jax.ShapeDtypeStruct((1,), "int32"),
        )
        traced, (_, fed) = jax.make_jaxpr(self.probe, return_shape=True)(shapes, row, task, {})
        used = [variable for equation in traced.jaxpr.eqns for variable in equation.invars]
        layers = _dense_layers(nnx.merge(structure, shapes))
        return {
            path: OUTPUT_AXIS[type(layers[path])]
            for path, variable in zip(by_path(shapes), traced.jaxpr.invars, strict=False)
            if [math.prod(each.shape[:-1]) for each in fed.get(path, [])] == [1]
            and sum(each is variable for each in used) == 1
        }

    def output_axes(self) -> Params:
        """For each parameter, the axis that runs over output units, or -1."""

        def axis(narrow: Any, wide: Any) -> int:
            grown = [place for place, size in enumerate(wide.shape) if size != narrow.shape[place]]
            return grown[0] if len(grown) == 1 else -1

        narrow, wide = (_abstract(self.model, self.input_shape, self.outputs * n)[1] for n in (1, 2))
        axes = jax.tree.map(axis, narrow, wide)
        if max(jax.tree.leaves(axes)) < 0:
            raise InputError(
                "multi_head sets the number of outputs, but this model's is fixed. "
                "Pass a function of (input_shape, outputs, rngs) that builds the model."
            )
        return axes

    def _abstract(self) -> tuple[Any, Params]:
        return _abstract(self.model, self.input_shape, self.outputs * self.heads)

    def _own_head(self, units: Any, task: Array | None) -> Array:
        if units.shape[1:] != (self.outputs * self.heads,):
            raise InputError(
                f"The model gives outputs of shape {units.shape[1:]} for each row, but this scenario "
                f"needs ({self.outputs * self.heads},). Change its last layer."
            )
        if self.heads == 1:
            return units
        assert task is not None
        by_head = units.reshape(len(units), self.heads, self.outputs)
        return jnp.where((task[:, None] == jnp.arange(self.heads))[..., None], by_head, 0).sum(1)


def by_path(params: Params) -> dict[Path, Any]:
    """The parameters in leaf order, each under its path of names."""
    return {tuple(entry.key for entry in path): leaf for path, leaf in jax.tree.leaves_with_path(params)}


def _dense_layers(module: nnx.Module) -> dict[Path, Any]:
    """The plain dense layers, under the paths of their kernels."""
    return {
        (*path, "kernel"): layer
        for path, layer in nnx.iter_graph(module)
        if type(layer) in OUTPUT_AXIS and layer.dot_general is jax.lax.dot_general
    }


def _initialise(model: Model, input_shape: tuple[int, ...], units: int, key: Array) -> tuple[Any, Params]:
    module = model.build(input_shape, units, nnx.Rngs(key))
    if isinstance(module, linen.Module):
        try:
            variables = dict(module.init({"params": key}, blank := jnp.zeros((1, *input_shape), jnp.float32)))
            # Initialisation lends its key to any layer that asks for one, and applying does not.
            module.apply(variables, blank, mutable=True)
        except errors.InvalidRngError:
            variables = {"params": None, "random numbers": None}
        structure, params, others = module, variables.pop("params"), list(variables)
    elif isinstance(module, nnx.Module):
        structure, state, rest = nnx.split(module, nnx.Param, ...)  # type: ignore[misc]
        params, others = (
            nnx.to_pure_dict(state),
            ["/".join(map(str, path)) for path in by_path(nnx.to_pure_dict(rest))],
        )
    else:
        raise InputError(f"The model function returned {type(module).__name__}, not a Flax module.")
    if others:
        raise InputError(
            f"The model holds state besides its parameters ({listed(others, 3)}). "
            "jaxcl trains stateless models: leave out BatchNorm and Dropout."
        )
    return structure, params


@functools.lru_cache(maxsize=64)
def _abstract(model: Model, input_shape: tuple[int, ...], units: int) -> tuple[Any, Params]:
    """The module without its arrays, and the shapes of its parameters."""
    structures = []

    def params_only() -> Params:
        structure, params = _initialise(model, input_shape, units, jax.random.key(0))
        structures.append(structure)
        return params

    shapes = jax.eval_shape(params_only)
    return structures[0], shapes
