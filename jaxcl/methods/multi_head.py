"""Parts of one network that are set aside for each task: its head, and a share of its hidden units."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.batch import Batch, Inputs
from jaxcl.learners.learner import Need, State
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.view import View
from jaxcl.models.weights import Params


class MultiHead(Strategy):
    """Each task has outputs of its own, chosen by the task label in training and at test.

    A head that no row uses and no gradient reaches does not move, under weight decay or momentum either.
    """

    head_per_task: ClassVar[bool] = True

    def init(self, view: View) -> State:
        # Refuses a model of fixed size before anything compiles.
        view.network.output_axes()

    def gate(self, state: State, inputs: Inputs) -> Array | None:
        return inputs.outputs

    def freeze(self, state: State, view: View, batch: Batch) -> Params:
        axes, used = view.network.output_axes(), units_of(view, batch)
        for gradient, axis in zip(jax.tree.leaves(view.gradients), jax.tree.leaves(axes), strict=True):
            if axis >= 0:
                used |= (jnp.moveaxis(gradient, axis, 0).reshape(len(used), -1) != 0).any(1)
        return jax.tree.map(lambda leaf, axis: axis < 0 or along(used, leaf, axis), view.params, axes)


def units_of(view: View, batch: Batch) -> Array:
    """[heads × outputs]: the output units that the real rows' tasks have."""
    assert batch.task is not None and batch.outputs is not None
    heads = view.network.heads
    in_head = (batch.task[:, None] % heads == jnp.arange(heads)) & (batch.weight > 0)[:, None]
    return (in_head[:, :, None] & batch.outputs[:, None, :]).any(0).ravel()


def along(values: Array, leaf: Array, axis: int) -> Array:
    """One value for each unit, shaped to broadcast along an axis of a parameter."""
    return values.reshape(-1, *[1] * (leaf.ndim - 1 - axis))


class XdG(Strategy):
    """Context-dependent gating: each task switches off its own fixed, random share of the hidden units.

    Masse et al. 2018, "Alleviating catastrophic forgetting using context-dependent gating and synaptic
    stabilization".
    """

    needs: ClassVar[set[Need]] = {"task_at_test"}
    gated: Annotated[float, Field(ge=0, lt=1)] = 0.8
    """The share of each hidden layer that is off. At least one unit stays on."""

    def init(self, view: View) -> list[Array]:
        def masks(number: int, units: int) -> Array:
            places = jnp.tile(jnp.arange(units), (view.problem.tasks or 1, 1))
            order = jax.random.permutation(jax.random.fold_in(view.key, number), places, 1, independent=True)
            return order >= jnp.minimum(jnp.round(self.gated * units), units - 1)

        return [masks(number, layer.inputs) for number, layer in enumerate(view.network.hidden_layers("XdG"))]

    def gate_hidden(self, state: list[Array], inputs: Inputs) -> list[Array]:
        return [masks[inputs.task] for masks in state]
