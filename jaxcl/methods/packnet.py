"""Packing tasks into one network by pruning."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field, NonNegativeInt

from jaxcl.batch import Batch, Inputs
from jaxcl.control import for_each_task, only_if
from jaxcl.learners.classifier import Classifier
from jaxcl.learners.learner import Past
from jaxcl.learners.strategy import Changed
from jaxcl.learners.view import Trainee, View
from jaxcl.methods.multi_head import MultiHead, along, units_of
from jaxcl.models.weights import Params

FREE = 2**31 - 1


class Packing(NamedTuple):
    taken_at: Params
    """For each weight, the boundary at which a task took it, or FREE."""
    finished_at: Array
    """[tasks]"""
    statistics: Params
    """[tasks, ...]: BatchNorm's, as each task left them."""


class PackNet(MultiHead):
    """After each task, prunes the smallest free weights, retrains the rest, and fixes those for good.

    A task predicts with its own head and the weights that were fixed by its end. Biases and norms are fixed
    after the first task, and a task that returns learns no more. Mallya and Lazebnik 2018.
    """

    pruned: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of each layer's free weights that a task gives back."""
    retrain_epochs: NonNegativeInt = 1

    def init(self, view: View) -> Packing:
        super().init(view)
        tasks = view.problem.tasks or 1
        taken_at = jax.tree.map(lambda leaf: jnp.full(leaf.shape, FREE, jnp.int32), view.params)
        statistics = jax.tree.map(lambda leaf: jnp.stack([leaf] * tasks), view.classifier.statistics)
        return Packing(taken_at, jnp.full(tasks, FREE, jnp.int32), statistics)

    def weigh(self, state: Packing, view: View, batch: Batch) -> Array:
        return state.finished_at[batch.task] == FREE

    def freeze(self, state: Packing, view: View, batch: Batch) -> Params:
        return jax.tree.map(
            lambda idle, at: idle & (at == FREE), super().freeze(state, view, batch), state.taken_at
        )

    def end_task(self, state: Packing, view: View, past: Past) -> Changed:
        # Under gradual drift some rows belong to neighbouring tasks.
        rows = past.fold(
            lambda rows, batch: rows.at[batch.task].add(batch.weight),
            jnp.zeros(len(state.finished_at), jnp.float32),
        )
        task = jnp.argmax(rows)
        state, trainee = only_if(
            state.finished_at[task] == FREE,
            lambda _: self._pack(state, view, past, task),
            (state, view.trainee),
        )
        return Changed(state, *trainee)

    def readout(self, state: Packing, classifier: Classifier, inputs: Inputs) -> Array:
        def logits_as(task: Array) -> Array:
            end = state.finished_at[task]
            params = jax.tree.map(
                lambda leaf, at: jnp.where(at <= end, leaf, 0), classifier.params, state.taken_at
            )
            statistics = jax.tree.map(
                lambda now, kept: jnp.where(end == FREE, now, kept[task]),
                classifier.statistics,
                state.statistics,
            )
            return replace(classifier, params=params, statistics=statistics).run(inputs).logits

        return for_each_task(inputs.task, logits_as)

    def _pack(self, state: Packing, view: View, past: Past, task: Array) -> tuple[Packing, Trainee]:
        assert view.boundaries is not None
        now = view.boundaries

        def own(batch: Batch) -> Batch:
            return replace(batch, weight=batch.weight * (batch.task == task))

        blank = jnp.zeros(view.network.heads * view.problem.outputs, bool)
        head = past.fold(lambda units, batch: units | units_of(view, own(batch)), blank)

        def kept(leaf: Array, at: Array, axis: int, movable: bool) -> Array:
            if axis >= 0 or leaf.ndim < 2 or not movable:
                return (at == FREE) & (axis < 0 or along(head, leaf, axis))
            place = jnp.argsort(
                jnp.argsort(jnp.where(at == FREE, jnp.abs(leaf), jnp.inf), axis=None)
            ).reshape(leaf.shape)
            return (at == FREE) & (place >= jnp.round(self.pruned * (at == FREE).sum()))

        axes = view.network.output_axes()
        keep = jax.tree.map(kept, view.params, state.taken_at, axes, view.network.movable)
        taken_at = jax.tree.map(lambda keep, at: jnp.where(keep, now, at), keep, state.taken_at)
        params = jax.tree.map(
            lambda leaf, at, axis: jnp.where((at == FREE) & (axis < 0), 0, leaf), view.params, taken_at, axes
        )

        def retrain(carried: Any, batch: Batch) -> Any:
            trainee, number = carried
            return only_if(
                own(batch).weight.any(), lambda _: view.descend(trainee, own(batch), keep, number), trainee
            ), number + 1

        start = (view.trainee._replace(params=params), jnp.int32(0))
        trainee, _ = lax.fori_loop(
            0, self.retrain_epochs, lambda _, each: past.fold(retrain, each, view.problem.batch_size), start
        )
        statistics = jax.tree.map(
            lambda kept, own: kept.at[task].set(own), state.statistics, trainee.statistics
        )
        return Packing(taken_at, state.finished_at.at[task].set(now), statistics), trainee
