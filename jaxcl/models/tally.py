"""A mark in a trace for each pass through a network, so that they can be counted. It compiles to nothing."""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

PASS = Primitive("network_pass")


def tallied(rows: Array) -> Array:
    """The same [rows, width], marked as the end of a forward pass. Differentiating marks the backward one."""
    return PASS.bind(rows, direction="forward", width=rows.shape[-1])


def _derivative(primals: Any, tangents: Any, *, direction: str, width: int) -> tuple[Array, Array]:
    marked = PASS.bind(*primals, direction=direction, width=width)
    return marked, PASS.bind(*tangents, direction="tangent", width=width)


def _transpose(cotangent: Any, _: Any, *, direction: str, width: int) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [cotangent]
    return [PASS.bind(cotangent, direction="backward", width=width)]


PASS.def_impl(lambda rows, **_: rows)
PASS.def_abstract_eval(lambda rows, **_: rows)
mlir.register_lowering(PASS, lambda _, rows, **__: [rows])
batching.defvectorized(PASS)
ad.primitive_jvps[PASS], ad.primitive_transposes[PASS] = _derivative, _transpose
