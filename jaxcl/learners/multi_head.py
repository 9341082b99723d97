"""One head for each task."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.batch import Batch, Inputs
from jaxcl.learners.learner import State
from jaxcl.learners.strategy import Strategy, View
from jaxcl.models.network import Params


class MultiHead(Strategy):
    """Each task has outputs of its own, chosen by the task label in training and at test.

    A head that no row of a step uses does not move, under weight decay or momentum either.
    """

    head_per_task: ClassVar[bool] = True

    def init(self, view: View) -> None:
        # Refuses a model of fixed size before anything compiles.
        view.network.output_axes()

    def gate(self, state: State, inputs: Inputs) -> Array | None:
        return inputs.outputs

    def freeze(self, state: State, view: View, batch: Batch) -> Params:
        assert batch.task is not None and batch.outputs is not None
        heads = view.network.heads
        in_head = (batch.task[:, None] % heads == jnp.arange(heads)) & (batch.weight > 0)[:, None]
        used = (in_head[:, :, None] & batch.outputs[:, None, :]).any(0).ravel()

        def movable(leaf: Array, axis: int) -> Array | bool:
            return axis < 0 or used.reshape(-1, *[1] * (leaf.ndim - 1 - axis))

        return jax.tree.map(movable, view.params, view.network.output_axes())
