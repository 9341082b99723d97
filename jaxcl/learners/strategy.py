"""The hooks through which a strategy changes the gradient learner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jax import Array

from jaxcl import randomness
from jaxcl.batch import Batch, Inputs, Problem
from jaxcl.learners.learner import Need, Past, State, refuse_misspelt_hooks
from jaxcl.learners.memory import Memory
from jaxcl.losses import restrict
from jaxcl.models.network import Network, Params
from jaxcl.options import Options


@dataclass(frozen=True)
class View:
    """What a hook may read."""

    problem: Problem
    network: Network
    params: Params
    optimizer_state: Any
    step: Array
    """The number of updates so far."""
    boundaries: Array | None
    """The number of boundaries so far; None where they are hidden."""
    seen: Array
    """[outputs]: the labels that earlier steps presented."""
    stream: Batch | None
    """This step's rows from the stream; None in `init` and `end_task`."""
    recall: Callable[[int], Batch]
    """Draws up to that many distinct rows from memory. Each hook has its own draw."""
    active: Callable[[Inputs], Array | None]
    """[rows, outputs]: the outputs that the training loss runs over, or None for all."""
    raw_key: Array

    @property
    def key(self) -> Array:
        """A key for `jax.random`, different for every seed, step, strategy and hook."""
        return randomness.jax_key(randomness.derive(self.raw_key, "user"))

    def logits(self, params: Params, inputs: Inputs) -> Array:
        """The outputs of each row's head, before any mask."""
        return self.network(params, inputs.x, inputs.task)

    def loss(self, params: Params, batch: Batch) -> Array:
        """The mean training loss on any rows, without the strategies' further terms."""
        return batch.mean(batch.losses(restrict(self.logits(params, batch), self.active(batch))))


class Changed(NamedTuple):
    """What `after_step` or `end_task` returns to replace the weights or the optimiser's state as well."""

    state: State
    params: Params = None
    optimizer_state: Any = None


class Strategy(Options):
    """A change to plain gradient descent. Override the hooks that you need; any strategies compose.

    Options are annotated class attributes. A float option is a traced array inside the hooks.
    """

    needs: ClassVar[frozenset[Need] | set[Need]] = frozenset()
    """What must be there. Overriding `end_task` implies "boundaries"."""
    head_per_task: ClassVar[bool] = False
    """Whether each task gets output units of its own, even for labels that tasks share."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_misspelt_hooks(cls, Strategy)

    def memory(self) -> Memory | None:
        """The memory that this strategy brings. A learner has at most one, which all may `recall`."""
        return None

    def init(self, view: View) -> State:
        """This strategy's state: any pytree of arrays."""
        return None

    def rehearse(self, state: State, view: View) -> Batch | None:
        """Extra rows for the forward pass. Combined by concatenation."""
        return None

    def gate(self, state: State, inputs: Inputs) -> Array | None:
        """[rows, outputs]: the outputs that stay active, in training and at test. Combined by product."""
        return None

    def weigh(self, state: State, view: View, batch: Batch) -> Array | None:
        """[rows]: weights in the main loss's weighted mean. Combined by product."""
        return None

    def loss(self, state: State, view: View, batch: Batch, logits: Array) -> Array | None:
        """A further term that depends on data; `logits` are unmasked. Combined by sum."""
        return None

    def penalty(self, state: State, params: Params) -> Array | None:
        """A term that depends on the parameters alone. Combined by sum."""
        return None

    def project(self, state: State, view: View, gradients: Params) -> Params:
        """The gradients that the optimiser gets. Applied in order."""
        return gradients

    def freeze(self, state: State, view: View, batch: Batch) -> Params | None:
        """Masks like the parameters, true where the update may move them. Combined by product."""
        return None

    def after_step(self, state: State, view: View, gradients: Params, update: Params) -> State | Changed:
        """The new state. `view.params` already holds the update. Applied in order."""
        return state

    def end_task(self, state: State, view: View, past: Past) -> State | Changed:
        """The new state at a boundary. Applied in order."""
        return state
