"""Dark experience replay."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat

from jaxcl.batch import Batch, concatenate
from jaxcl.learners.learner import State
from jaxcl.learners.rehearsal import Rehearsal
from jaxcl.learners.view import View
from jaxcl.losses import masked_mean, restrict


class DER(Rehearsal):
    """Matches the logits that remembered examples had when they were stored.

    L = CE(stream) + alpha × the mean over rows and outputs of (logits − stored logits)². Buzzega et al. 2020,
    "Dark experience for general continual learning".
    """

    stores_logits: ClassVar[bool] = True
    alpha: NonNegativeFloat = 1.0

    def rehearse(self, state: State, view: View) -> Batch | None:
        return view.recall(self.rows(view))

    def weigh(self, state: State, view: View, batch: Batch) -> Array:
        return jnp.ones(len(batch.x), bool).at[view.own].set(False)

    def loss(self, state: State, view: View, batch: Batch, logits: Array) -> Array | None:
        if batch.logits is None:
            return None
        first = slice(view.own.start, view.own.start + self.rows(view))
        return self.alpha * masked_mean(
            jnp.square(logits - batch.logits).mean(-1)[first], batch.weight[first]
        )


class DERPP(DER):
    """DER++: DER, plus beta × the cross-entropy on a second draw from memory."""

    beta: NonNegativeFloat = 0.5

    def rehearse(self, state: State, view: View) -> Batch | None:
        return concatenate([view.recall(self.rows(view), draw) for draw in (0, 1)])

    def loss(self, state: State, view: View, batch: Batch, logits: Array) -> Array | None:
        if (matching := super().loss(state, view, batch, logits)) is None:
            return None
        second = slice(view.own.start + self.rows(view), view.own.stop)
        losses = batch.losses(restrict(logits, view.active(batch)))
        return matching + self.beta * masked_mean(losses[second], batch.weight[second])
