"""Learning without forgetting."""

from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from jaxcl.batch import Batch
from jaxcl.learners.learner import Past
from jaxcl.learners.rehearsal import new_share
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.teacher import Teacher, distillation
from jaxcl.learners.view import View, in_training
from jaxcl.losses import masked_mean


class LwF(Strategy):
    """Distils the last task's model on the new inputs.

    Adds strength × T² KL(teacher ‖ student) at temperature T over the old labels. Where predictions use the
    task label, it is the mean of that over the old tasks' heads. Li and Hoiem 2016.
    """

    strength: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 2.0
    distilled: Literal["old", "all"] = "old"
    """The outputs under the softmax of a single head."""
    balance: Literal["rows", "tasks", "old_tasks"] = "rows"
    """The plain sum; or in task t, 1/t of the main loss and 1 − 1/t of this term; or t − 1 times it."""

    def init(self, view: View) -> Teacher:
        return Teacher.untaught(view)

    def weigh(self, state: Teacher, view: View, batch: Batch) -> Array | None:
        return new_share(view) if self.balance == "tasks" else None

    def loss(self, state: Teacher, view: View, batch: Batch, logits: Array) -> Array:
        def as_task(task: Array, old: Array) -> Array:
            rows, student = batch, logits
            if view.by_task:
                rows = replace(
                    batch, task=jnp.full(len(batch.x), task), outputs=jnp.tile(old, (len(batch.x), 1))
                )
                student = view.classifier.run(rows, in_training(rows, view.raw_key)).logits
            among = old if view.by_task or self.distilled == "old" else None
            return batch.mean(distillation(student, state.logits(view, rows), among, self.temperature))

        # The layers before the heads do not depend on the task, so they run once for all.
        each = jax.vmap(as_task)(jnp.arange(len(state.taught), dtype=jnp.int32), state.taught)
        shares: dict[str, Any] = {"rows": 1, "tasks": 1 - new_share(view), "old_tasks": view.boundaries}
        return self.strength * shares[self.balance] * masked_mean(each, state.taught.any(1))

    def end_task(self, state: Teacher, view: View, past: Past) -> Teacher:
        return state.renewed(view, past)
