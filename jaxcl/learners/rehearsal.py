"""The options and weights that the methods which replay share."""

from typing import Annotated, Any, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import Field, PositiveInt

from jaxcl.errors import InputError
from jaxcl.learners.exemplars import EndOfTask, Herding, TaskSample
from jaxcl.learners.memory import MAX_CAPACITY, ClassBalanced, Memory, Reservoir
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.view import View

Policy = Literal["reservoir", "class_balanced", "task_sample", "end_of_task", "herding"]
Rows = Annotated[int, Field(ge=0, le=2**20)]
POLICIES: dict[str, type[Memory]] = {
    "reservoir": Reservoir,
    "class_balanced": ClassBalanced,
    "task_sample": TaskSample,
    "end_of_task": EndOfTask,
    "herding": Herding,
}


class Rehearsal(Strategy):
    """The base of strategies that bring a memory and draw from it at every step."""

    capacity: Annotated[int, Field(gt=0, le=MAX_CAPACITY)] = 500
    """How many examples the memory holds."""
    replay_batch: Rows | None = None
    """Rows drawn at each step; by default the batch size."""
    policy: Policy = "reservoir"
    """Which examples are kept. The last three take them at boundaries."""
    per_task: PositiveInt | Literal["equal"] | None = None
    """For those three, the most that one task adds."""

    def check(self) -> None:
        if self.per_task and not issubclass(POLICIES[self.policy], EndOfTask):
            raise InputError(
                'per_task belongs to a policy that acts at boundaries, such as "end_of_task". Remove it.'
            )

    def memory(self) -> Memory | None:
        limits: dict[str, Any] = {"per_task": self.per_task} if self.per_task else {}
        return POLICIES[self.policy](capacity=self.capacity, **limits) if self.capacity else None

    def rows(self, view: View) -> int:
        """How many are drawn at each step."""
        return min(view.problem.batch_size if self.replay_batch is None else self.replay_batch, self.capacity)


def new_share(view: View) -> Array:
    """1/t in the t-th task."""
    assert view.boundaries is not None
    return 1 / (view.boundaries + 1).astype(jnp.float32)


def two_means(old: Array, weight: Array, new_part: Array | float, old_part: Array | float) -> Array:
    """[rows]: the factors that turn a sum over rows into so much of each group's mean."""
    new_total, old_total = (jnp.maximum(jnp.where(group, weight, 0).sum(), 1) for group in (~old, old))
    return jnp.where(old, old_part / old_total, new_part / new_total)
