"""The hooks through which a strategy changes the gradient learner."""

from typing import Any, ClassVar, NamedTuple

from jax import Array

from jaxcl.batch import Batch, Inputs
from jaxcl.learners.classifier import Classifier
from jaxcl.learners.learner import Need, Past, State, declared_needs, refuse_misspelt_hooks
from jaxcl.learners.memory import Memory
from jaxcl.learners.view import View
from jaxcl.models.weights import Params
from jaxcl.options import Options


class Changed(NamedTuple):
    """What `after_step` or `end_task` returns to replace more than its own state."""

    state: State
    params: Params = None
    optimizer_state: Any = None
    statistics: Params = None


class Strategy(Options):
    """A change to plain gradient descent. Override the hooks that you need; any strategies compose.

    Options are annotated class attributes. A float option is a traced array inside the hooks.
    """

    needs: ClassVar[frozenset[Need] | set[Need]] = frozenset()
    """What must be there. Overriding `end_task` implies "boundaries"."""
    head_per_task: ClassVar[bool] = False
    """Whether each task gets output units of its own, even for labels that tasks share."""
    stores_logits: ClassVar[bool] = False
    """Whether memory keeps each example's logits from the time when it was stored."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_misspelt_hooks(cls, Strategy)

    def requirements(self) -> dict[Need, str]:
        """Every need, with the name of what has it. Override this where they depend on the options."""
        return declared_needs(self, Strategy) | (
            {"task_at_test": type(self).__name__} if self.head_per_task else {}
        )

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

    def gate_hidden(self, state: State, inputs: Inputs) -> list[Array] | None:
        """[rows, units] for each hidden layer: factors on its units. Combined by product."""
        return None

    def criterion(self, state: State, view: View, batch: Batch, logits: Array) -> Array:
        """[rows]: the main loss of each row; `logits` are masked. One strategy at most overrides it."""
        return batch.losses(logits)

    def weigh(self, state: State, view: View, batch: Batch) -> Array | None:
        """[rows]: weights in the main loss's mean, or one number that scales it. Combined by product.

        Rows that a boolean mask leaves out have weight 0 in the batch that the other strategies weigh.
        """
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
        """The new state at a boundary, after memory has taken its share of the task. Applied in order."""
        return state

    def readout(self, state: State, classifier: Classifier, inputs: Inputs) -> Array:
        """[rows, outputs]: the logits that predictions use. One strategy at most overrides it."""
        return classifier.run(inputs).logits
