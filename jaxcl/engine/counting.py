"""What a traced computation costs, as far as its shapes tell."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl.models.tally import PASS

COUNTS = ("flops", "forward_examples", "backward_examples")

ELEMENTWISE = frozenset(
    "abs add add_any cos div erf erf_inv exp exp2 expm1 integer_pow log log1p logistic max min mul neg pow "  # noqa: SIM905
    "rsqrt sign sin sqrt square sub tanh".split()
)
REDUCTIONS = frozenset(
    {"argmax", "argmin", "cumsum", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"}
)
# Leading terms, in units of rows × columns × the smaller of the two (Golub and Van Loan).
FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4 / 3, "eigh": 9, "svd": 21}
UNCOUNTABLE = frozenset({"fft", "ffi_call", "pallas_call", "pure_callback"})


class Cost(NamedTuple):
    fixed: np.ndarray
    """The `COUNTS` that every call has."""
    varies: bool
    """Whether loops or branches add more, which only running them tells."""


def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
    """For reading rows, whose cost is the stream's and depends on which scenarios share a program."""

    def read_uncounted(*arguments: Any) -> Any:
        return function(*arguments)

    return jax.jit(read_uncounted)


def cost_of(jaxpr: Any, wanted: Sequence[bool] | None = None) -> Cost:
    """Leaves out what none of the `wanted` outputs needs, as the compiler will."""
    wanted = wanted or [True] * len(jaxpr.outvars)
    needed = {id(each) for each, is_wanted in zip(jaxpr.outvars, wanted, strict=True) if is_wanted}
    fixed, varies = np.zeros(len(COUNTS)), False
    for equation in reversed(jaxpr.eqns):
        if any(used := [id(each) in needed for each in equation.outvars]):
            needed.update(map(id, equation.invars))
            own = cost_of_one(equation, used)
            fixed, varies = fixed + own.fixed, varies or own.varies
    return Cost(fixed, varies)


def cost_of_one(equation: Any, used: Sequence[bool] | None = None) -> Cost:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is PASS:
        rows = equation.outvars[0].aval.size // params["width"]
        return Cost(
            rows * np.array([0, *(params["direction"] == way for way in ("forward", "backward"))]), False
        )
    if params.get("name") == "read_uncounted":
        return Cost(np.zeros(len(COUNTS)), False)
    if name == "while" or is_choice(equation):
        inner = [cost_of(each.jaxpr) for each in params.get("branches") or [params["body_jaxpr"]]]
        return Cost(np.zeros(len(COUNTS)), any(each.varies or each.fixed.any() for each in inner))
    if name == "scan":
        body = cost_of(params["jaxpr"].jaxpr)
        return Cost(params["length"] * body.fixed, body.varies)
    if name not in UNCOUNTABLE and (called := called_by(equation)) is not None:
        return cost_of(called, used if len(called.outvars) == len(equation.outvars) else None)
    return Cost(np.array([_flops(equation), 0.0, 0.0]), False)


def is_choice(equation: Any) -> bool:
    return equation.primitive.name == "cond" and not equation.params.get("branches_platforms")


def called_by(equation: Any) -> Any:
    """The jaxpr that it runs once. Of the forms for several platforms the plain one, so all count alike."""
    params = equation.params
    if equation.primitive.name == "custom_linear_solve":
        return params["jaxprs"].solve.jaxpr
    named = [params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params]
    called = (params.get("branches") or named or [None])[-1]
    return getattr(called, "jaxpr", called)


def _flops(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if name in UNCOUNTABLE:
        return math.nan
    inputs, outputs = ([each.aval for each in side] for side in (equation.invars, equation.outvars))
    if not inputs or not jnp.issubdtype(getattr(inputs[0], "dtype", bool), jnp.inexact):
        return 0
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * outputs[0].size * math.prod(inputs[0].shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        taps = inputs[1].size / inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * outputs[0].size * taps / math.prod(params["lhs_dilation"])
    if name in FACTORISATIONS:
        return FACTORISATIONS[name] * inputs[0].size * min(inputs[0].shape[-2:])
    if name == "triangular_solve":
        return outputs[0].size * inputs[0].shape[-1]
    if name == "scatter-add":
        return inputs[2].size
    if name.startswith("reduce_window"):
        return outputs[0].size * math.prod(params["window_dimensions"])
    return outputs[0].size if name in ELEMENTWISE else inputs[0].size if name in REDUCTIONS else 0
