"""The model as it stood at the last boundary, and distillation from it."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.batch import Batch, Inputs
from jaxcl.learners.learner import Past
from jaxcl.learners.view import View
from jaxcl.losses import restrict
from jaxcl.models.weights import Params


class Teacher(NamedTuple):
    params: Params
    statistics: Params
    taught: Array
    """[task, outputs]: the labels that it has learned. One row stands for all unless `View.by_task`."""

    @classmethod
    def untaught(cls, view: View) -> "Teacher":
        tasks = (view.by_task and view.problem.tasks) or 1
        return cls(view.params, view.classifier.statistics, jnp.zeros((tasks, view.problem.outputs), bool))

    def renewed(self, view: View, past: Past) -> "Teacher":
        def note(taught: Array, batch: Batch) -> Array:
            label = 0 if view.problem.regression else batch.y
            task = batch.task if view.by_task else jnp.zeros(len(batch.y), jnp.int32)
            return taught.at[task, label].max(batch.weight > 0)

        return Teacher(view.params, view.classifier.statistics, past.fold(note, self.taught))

    def logits(self, view: View, inputs: Inputs) -> Array:
        return replace(view.classifier, params=self.params, statistics=self.statistics).run(inputs).logits


def distillation(student: Array, teacher: Array, among: Array | None, temperature: float) -> Array:
    """[rows]: T² KL(softmax(teacher / T) ‖ softmax(student / T)), with `among` picked before the softmax.

    A single output is a regression's, and gets the squared error.
    """
    if student.shape[-1] == 1:
        return jnp.square(student - teacher)[..., 0]
    log_q, log_p = (jax.nn.log_softmax(restrict(each / temperature, among)) for each in (student, teacher))
    return temperature**2 * (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
