"""Shrink and perturb."""

from typing import Annotated

import jax
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxcl.control import only_if
from jaxcl.learners.learner import Need, Past, State
from jaxcl.learners.strategy import Changed, Strategy
from jaxcl.learners.view import View
from jaxcl.models.weights import Params


class ShrinkPerturb(Strategy):
    """Restores plasticity by θ ← shrink × θ + noise × newly drawn initial weights.

    Ash and Adams 2020, "On warm-starting neural network training".
    """

    shrink: Annotated[float, Field(ge=0, le=1)] = 0.4
    noise: NonNegativeFloat = 0.1
    every: PositiveInt | None = None
    """Acts every so many steps; by default at the first step after each boundary."""

    def requirements(self) -> dict[Need, str]:
        return {} if self.every else super().requirements()

    def init(self, view: View) -> State:
        return False

    def after_step(self, state: State, view: View, gradients: Params, update: Params) -> Changed:
        def mixed(params: Params) -> Params:
            fresh, _ = view.network.init(view.key, given=False)
            return jax.tree.map(lambda old, new: self.shrink * old + self.noise * new, params, fresh)

        due = (view.step > 0) & (view.step % self.every == 0) if self.every else state
        return Changed(False, only_if(due, mixed, view.params))

    def end_task(self, state: State, view: View, past: Past) -> State:
        # Waiting for the next step lets the test at this boundary see the trained weights.
        return True
