"""Moves a learner's state into that of a problem with more labels or tasks."""

from typing import Any

import jax
import numpy as np

from jaxcl.batch import Problem


def grown(state: Any, fresh: Any, old: Problem, new: Problem) -> Any:
    """Each array of `fresh` with the old one in its leading corner. What is new keeps its initial value."""
    old_heads, new_heads = ((each.tasks_share_labels and each.tasks) or 1 for each in (old, new))

    def one(before: Any, after: Any) -> Any:
        if before.shape == after.shape:
            return before
        before, after = np.asarray(before), np.array(after)
        sizes = list(zip(before.shape, after.shape, strict=True))
        if new_heads == 1 or (units := (old_heads * old.outputs, new_heads * new.outputs)) not in sizes:
            after[tuple(map(slice, before.shape))] = before
            return after
        # Output units lie head by head. One head that served all tasks is copied for each of them.
        axis = sizes.index(units)
        before, heads = (np.moveaxis(each, axis, 0) for each in (before, after))
        heads = heads.reshape(new_heads, new.outputs, *heads.shape[1:]).copy()
        heads[: old.tasks, : old.outputs] = before.reshape(old_heads, old.outputs, *before.shape[1:])
        return np.moveaxis(heads.reshape(-1, *before.shape[1:]), 0, axis)

    return jax.tree.map(one, state, fresh)
