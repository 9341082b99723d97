"""Turns a user's raw rows, labels and tasks into batches, and outputs back into labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcl.batch import Batch, Inputs, Problem
from jaxcl.errors import InputError, unknown
from jaxcl.losses import Criterion


@dataclass(frozen=True)
class Layout:
    input_shape: tuple[int, ...]
    labels: tuple[Any, ...] | None
    """The label of each output; None for regression."""
    tasks: tuple[tuple[Any, ...], ...] | None
    """The labels of each task; None where tasks are not told."""
    tasks_share_labels: bool = False
    """Set where heads were split although no two tasks happen to have a label in common."""
    pixels: bool | None = None
    """Whether the run's data was uint8, which is divided by 255. None takes each x by its own type."""

    def __post_init__(self) -> None:
        if self.labels is not None and (len(set(self.labels)) < len(self.labels) or len(self.labels) < 2):
            raise InputError(
                "labels must be a count of 2 or more, a list of distinct labels, or None for regression."
            )
        self.task_outputs()

    def problem(self, batch_size: int) -> Problem:
        outputs = self.task_outputs()
        shared = outputs is not None and (self.tasks_share_labels or bool(outputs.sum(0).max() > 1))
        return Problem(
            self.input_shape,
            len(self.labels or [0]),
            self.labels is None,
            batch_size,
            len(self.tasks or ()) or None,
            shared,
        )

    def task_outputs(self) -> np.ndarray | None:
        """[task, outputs]"""
        if not self.tasks:
            return None
        if self.labels is None:
            return np.ones((len(self.tasks), 1), bool)
        return np.stack([np.isin(np.arange(len(self.labels)), self._codes(own)) for own in self.tasks])

    def inputs(self, x: Any, task: Any) -> Inputs:
        x = np.asarray(x)
        if x.ndim < 2 or math.prod(x.shape[1:]) != math.prod(self.input_shape) or x.dtype.kind not in "biuf":
            raise InputError(
                f"x must hold numeric rows of shape {list(self.input_shape)}; got {x.dtype} {list(x.shape)}."
                + " For a single row, give x[None]." * (x.size == math.prod(self.input_shape))
            )
        if self.pixels and x.dtype != np.uint8 and x.max(initial=0) > 1:
            raise InputError(
                "This model learned from uint8 pixels. Give x as uint8, or as floats from 0 to 1."
            )
        if self.pixels is False and x.dtype == np.uint8:
            raise InputError(
                "This model learned from floats, and uint8 would be divided by 255. Give x as floats."
            )
        # Flat rows and axes of length 1 are unambiguous. Swapped axes are not.
        given, wanted = ([size for size in shape if size > 1] for shape in (x.shape[1:], self.input_shape))
        if min(len(given), len(wanted)) > 1 and given != wanted:
            raise InputError(
                f"A row of x has shape {list(x.shape[1:])}, but the model's have {list(self.input_shape)}."
            )
        x = (x * np.float32(1 / 255) if x.dtype == np.uint8 else x.astype(np.float32)).reshape(
            -1, *self.input_shape
        )
        if task is None:
            return Inputs(x, None, None)
        outputs, task = self.task_outputs(), np.asarray(task)
        if outputs is None:
            raise InputError("This learner knows no tasks. Leave out task.")
        if task.shape not in ((), (len(x),)) or not np.isin(task, np.arange(len(outputs))).all():
            raise InputError(f"task must be a number from 0 to {len(outputs) - 1}, or one for each row.")
        task = np.broadcast_to(task, len(x)).astype(np.int32)
        return Inputs(x, task, outputs[task])

    def batch(self, inputs: Inputs, y: Any, criterion: Criterion | None = None) -> Batch:
        """`criterion` has a scale for each output."""
        rows, y = len(inputs.x), np.asarray(y)
        if y.shape != (rows,):
            raise InputError(f"y must hold one label for each of the {rows} rows; got shape {list(y.shape)}.")
        if self.labels is None and (y.dtype.kind not in "biuf" or not np.isfinite(y).all()):
            raise InputError("For regression, y must hold finite numbers.")
        if self.tasks and inputs.task is None:
            raise InputError("This learner has tasks. Say which these rows belong to, with task=.")
        y = y.astype(np.float32) if self.labels is None else self._codes(y.tolist())
        output = np.zeros(rows, int) if self.labels is None else y
        if inputs.outputs is not None and not inputs.outputs[np.arange(rows), output].all():
            raise InputError("A row has a label that its task does not have. Check y and task.")
        each = criterion and Criterion(criterion.scale[output], np.tile(criterion.mix, (rows, 1)))
        flags: tuple[Any, Any] = (np.ones(rows, np.float32), np.zeros(rows, bool))
        return Batch(inputs.x, inputs.task, inputs.outputs, y, *flags, each)

    def _codes(self, labels: Sequence[Any]) -> np.ndarray:
        codes = {label: code for code, label in enumerate(self.labels or ())}
        for label in set(labels) - codes.keys():
            raise unknown("label", label, codes)
        return np.array([codes[label] for label in labels], np.int32)


def padded(rows: Any, size: int) -> Any:
    """With blank rows, which have weight 0, up to `size`."""
    return jax.tree.map(lambda leaf: np.pad(leaf, [(0, size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)), rows)
