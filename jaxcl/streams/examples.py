"""A few inputs of a few contexts, to show what a scenario's drift looks like."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcl import leaves
from jaxcl.randomness import root_key
from jaxcl.streams.contexts import Changes
from jaxcl.streams.plan import Plan
from jaxcl.streams.transforms import transform

CONTEXTS, EACH, MOST_VALUES = 6, 10, 2**22


def examples_of(plan: Plan) -> dict[str, np.ndarray]:
    """Raw rows [context, example] with their contexts' changes. Nothing compiles. A generator has none."""
    source, pool, shape = plan.draft.material.source, plan.cut.train, plan.stream.form.problem.input_shape
    count = min(EACH, MOST_VALUES // (CONTEXTS * math.prod(shape)))
    if source.x is None or not count:
        return {}
    visited = plan.stream.schedule.visits.context
    visited = visited[np.sort(np.unique(visited, return_index=True)[1])]
    contexts = visited[np.unique(np.linspace(0, len(visited) - 1, CONTEXTS).round().astype(int))]
    rows = np.zeros((len(contexts), count), int)
    for own, context in zip(rows, contexts, strict=True):
        taken = np.diff(pool.ends[context], prepend=0)
        groups = np.flatnonzero(taken)
        group, number = groups[np.arange(count) * len(groups) // count], np.arange(count)
        within = (pool.first[context, group] + number % taken[group]) % pool.group_size[context, group]
        own[:] = pool.group_start[context, group] + within
    rows = rows if source.order is None else source.order[rows]
    y, names = source.y[rows], plan.draft.names
    labels = (
        np.char.mod("%.3g", y)
        if names is None
        else np.array(names, str)[plan.draft.labels[contexts[:, None], y]]
    )
    changes = jax.tree.map(lambda table: table[contexts], plan.draft.changes._replace(criterion=None))
    return leaves.named(changes) | {
        "x": source.x[rows].reshape(*rows.shape, *shape),
        "labels": labels,
        "contexts": contexts,
    }


def as_presented(examples: Mapping[str, np.ndarray]) -> np.ndarray:
    """[context, example, ...]: the inputs after their contexts' changes, but not standardised."""
    x = np.nan_to_num(examples["x"] / 255 if examples["x"].dtype == np.uint8 else examples["x"]).astype(
        np.float32
    )
    changes = Changes._make(map(examples.get, Changes._fields))
    keys: Any = np.stack([root_key(number) for number in range(x.shape[1])])
    each: Any = jax.vmap(functools.partial(transform, x.shape[2:]), (0, None, 0))
    return np.asarray(jax.vmap(each, (0, 0, None))(x.reshape(*x.shape[:2], -1), changes, keys)).reshape(
        x.shape
    )
