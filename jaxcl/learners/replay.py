"""Experience replay."""

from typing import Annotated, Literal

from pydantic import Field

from jaxcl.batch import Batch
from jaxcl.learners.learner import State
from jaxcl.learners.memory import MAX_CAPACITY, ClassBalanced, Memory, Reservoir
from jaxcl.learners.strategy import Strategy, View


class Replay(Strategy):
    """Each step also trains on rows from a bounded memory, with one mean over all rows.

    Chaudhry et al. 2019, "On tiny episodic memories in continual learning".
    """

    capacity: Annotated[int, Field(ge=0, le=MAX_CAPACITY)] = 500
    """How many examples the memory holds."""
    replay_batch: Annotated[int, Field(ge=0, le=2**20)] | None = None
    """Rows replayed at each step; by default the batch size."""
    policy: Literal["reservoir", "class_balanced"] = "reservoir"
    """Which examples are kept."""

    def memory(self) -> Memory | None:
        policy = Reservoir if self.policy == "reservoir" else ClassBalanced
        return policy(capacity=self.capacity) if self.capacity else None

    def rehearse(self, state: State, view: View) -> Batch | None:
        rows = view.problem.batch_size if self.replay_batch is None else self.replay_batch
        return view.recall(min(rows, self.capacity)) if rows and self.capacity else None
