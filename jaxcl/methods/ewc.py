"""Elastic weight consolidation."""

from typing import Annotated

from jax import Array
from pydantic import Field, NonNegativeFloat

from jaxcl.errors import InputError
from jaxcl.learners.anchor import Anchor
from jaxcl.learners.importance import FisherKind, diagonal_fisher
from jaxcl.learners.learner import Need, Past
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.view import View
from jaxcl.models.weights import Params


class EWC(Strategy):
    """Adds (strength / 2) Σ F (θ − θ*)² for each past task, with F its diagonal Fisher information.

    Kirkpatrick et al. 2017. The online form (Schwarz et al. 2018) keeps one term, centred on the
    latest weights, with F ← decay × F + F_task.
    """

    strength: NonNegativeFloat = 1.0
    """λ. Its scale differs between libraries."""
    online: bool = False
    decay: Annotated[float, Field(ge=0, le=1)] = 1.0
    """γ of the online form."""
    fisher: FisherKind = "exact"
    """The labels that F averages over: all by the model's probability, one sampled, the true one, or the
    true one weighted by its probability."""

    def check(self) -> None:
        if self.decay != 1 and not self.online:
            raise InputError("decay belongs to online EWC. Set online = true, or remove it.")

    def requirements(self) -> dict[Need, str]:
        return super().requirements() | (
            {"classes": 'fisher = "weighted"'} if self.fisher == "weighted" else {}
        )

    def init(self, view: View) -> Anchor:
        return Anchor.loose(view.params)

    def penalty(self, state: Anchor, params: Params) -> Array:
        return self.strength * state.penalty(params)

    def end_task(self, state: Anchor, view: View, past: Past) -> Anchor:
        task = Anchor(diagonal_fisher(view, past, self.fisher), view.params)
        return state.moved(task, self.decay) if self.online else state.plus(task)
