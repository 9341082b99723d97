"""A method: the parts that make up one learner, and its own training settings."""

from typing import Any

from jaxcl.errors import InputError
from jaxcl.learners.baselines import Joint
from jaxcl.learners.gradient import GradientLearner
from jaxcl.learners.learner import Learner
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.train import Train
from jaxcl.options import Options, Sweep


class Method(Options):
    """Strategies to compose, or one learner of its own: `Method(Replay(), EWC(), train=Train(...))`."""

    parts: tuple[Any, ...]
    train: Train | None = None
    """Settings that replace those of the experiment's `train`."""

    def __init__(self, /, *parts: Strategy | Learner | Sweep, **options: Any) -> None:
        super().__init__(**{"parts": parts} | options)

    def check(self) -> None:
        for part in self.parts:
            if not isinstance(part, Strategy | Learner):
                raise InputError(f"A method is made of strategies, such as jaxcl.Replay(); got {part!r:.80}.")
            if isinstance(part, Learner) and len(self.parts) > 1:
                raise InputError(f"{type(part).__name__} is a learner of its own and takes no other parts.")

    @classmethod
    def of(cls, entry: Any) -> "Method":
        """From a method, one part or a list of parts."""
        return (
            entry
            if isinstance(entry, cls)
            else cls(*entry)
            if isinstance(entry, list | tuple)
            else cls(entry)
        )

    @property
    def joint(self) -> bool:
        return any(isinstance(part, Joint) for part in self.parts)

    def learner(self) -> Learner:
        if self.parts and isinstance(self.parts[0], Learner):
            return self.parts[0]
        return GradientLearner(strategies=self.parts)
