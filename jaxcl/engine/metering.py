"""Runs a computation and gives its cost. Loops of no fixed length count their turns as they run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util

from jaxcl.control import Carried, choose, uncompiled
from jaxcl.engine.counting import COUNTS, cost_of, cost_of_one, is_choice

NOTHING, UNKNOWN = (np.full(len(COUNTS), value, np.float32) for value in (0, np.nan))
PLAIN_CALLS = frozenset(
    {"jit", "closed_call", "eval_jaxpr", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
)

Outcome = tuple[list[Any], Any]
"""The outputs, and the cost beyond the fixed one."""


def metered(work: Callable[[], Carried]) -> tuple[Carried, Array]:
    """What `work` returns, and its `COUNTS`."""
    if uncompiled():
        return work(), jnp.asarray(UNKNOWN)
    traced, shapes = jax.make_jaxpr(work, return_shape=True)()
    outputs, cost = _in_full(traced, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), cost


def _in_full(closed: Any, arguments: Sequence[Any]) -> Outcome:
    outputs, extra = _run(closed, arguments)
    return outputs, jnp.asarray(cost_of(closed.jaxpr).fixed.astype(np.float32) + extra)


def _run(closed: Any, arguments: Sequence[Any]) -> Outcome:
    jaxpr, extra = getattr(closed, "jaxpr", closed), NOTHING
    given = [*getattr(closed, "consts", ()), *arguments]
    values = dict(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), given, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if hasattr(each, "val") else values[id(each)] for each in variables]

    for equation in jaxpr.eqns:
        origin = equation.source_info
        scope = source_info_util.current_name_stack() + origin.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=scope), equation.ctx.manager:
            if cost_of_one(equation).varies:
                outputs, own = _run_varying(equation, read(equation.invars))
                extra = extra + own
            else:
                outputs = _as_it_is(equation, read(equation.invars))
        values.update(zip(map(id, equation.outvars), outputs, strict=True))
    return read(jaxpr.outvars), extra


def _as_it_is(equation: Any, arguments: list[Any]) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _run_varying(equation: Any, arguments: list[Any]) -> Outcome:
    name, params = equation.primitive.name, equation.params
    if name == "while":
        return _while(params, arguments)
    if name == "scan":
        return _scan(equation, arguments)
    if is_choice(equation):
        branches = [lambda rest, each=each: _in_full(each, rest) for each in params["branches"]]
        return lax.switch(arguments[0], branches, arguments[1:])
    if name in PLAIN_CALLS:
        return _run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], arguments)
    # Taking the others apart would lose their own rules, as for vmap.
    return _as_it_is(equation, arguments), UNKNOWN


def _while(params: dict[str, Any], arguments: list[Any]) -> Outcome:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    tested, constant = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(loop: tuple[Any, ...]) -> Array:
        """One flag, or one for each entry if the loop was mapped before it came here."""
        return _run(test, [*arguments[:tested], *loop[0]])[0][0]

    def turn(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        carried, turns, extra = loop
        carried, own = _run(body, [*arguments[tested:constant], *carried])
        if test.out_avals[0].ndim:
            carried = choose(goes_on(loop), carried, loop[0])
        return carried, turns + 1, extra + own

    # Counting turns keeps the sum exact, however long the loop.
    outputs, turns, extra = lax.while_loop(
        lambda loop: jnp.any(goes_on(loop)), turn, (arguments[constant:], jnp.int32(0), NOTHING)
    )
    return outputs, turns * cost_of(body.jaxpr).fixed.astype(np.float32) + extra


def _scan(equation: Any, arguments: list[Any]) -> Outcome:
    body = equation.params["jaxpr"]

    def stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = len(equation.outvars) - stacked(equation.outvars, body.jaxpr.outvars)
    first_slice = len(arguments) - stacked(equation.invars, body.jaxpr.invars)
    constants, start = arguments[: first_slice - carries], arguments[first_slice - carries : first_slice]

    def turn(loop: Outcome, slices: list[Any]) -> tuple[Outcome, list[Any]]:
        outputs, own = _run(body, [*constants, *loop[0], *slices])
        return (outputs[:carries], loop[1] + own), outputs[carries:]

    (carried, extra), stacks = lax.scan(
        turn, (start, NOTHING), arguments[first_slice:], equation.params["length"], equation.params["reverse"]
    )
    return [*carried, *stacks], extra
