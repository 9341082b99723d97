"""A method: the parts that make up one learner, and its own training settings."""

from typing import Any

from pydantic import InstanceOf

from jaxcl.errors import InputError
from jaxcl.learners.baselines import Joint
from jaxcl.learners.detectors import Detector
from jaxcl.learners.gradient import GradientLearner
from jaxcl.learners.learner import Learner
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.train import Train
from jaxcl.learners.watched import Watched
from jaxcl.options import Options, Sweep


class Method(Options):
    """Strategies to compose, or one learner of its own: `Method(Replay(), EWC(), train=Train(...))`."""

    parts: tuple[Any, ...]
    train: Train | None = None
    """Settings that replace those of the experiment's `train`."""
    detector: InstanceOf[Detector] | None = None
    """Gives the boundaries in place of the scenario."""

    def __init__(self, /, *parts: Strategy | Learner | Sweep, **options: Any) -> None:
        super().__init__(**{"parts": parts} | options)

    def check(self) -> None:
        for part in self.parts:
            if not isinstance(part, Strategy | Learner):
                raise InputError(f"A method is made of strategies, such as jaxcl.Replay(); got {part!r:.80}.")
            if isinstance(part, Learner) and len(self.parts) > 1:
                raise InputError(f"{type(part).__name__} is a learner of its own and takes no other parts.")
        if self.detector and self.joint:
            raise InputError("joint does not meet the stream in order, so it takes no detector. Remove one.")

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
        learner = next((part for part in self.parts if isinstance(part, Learner)), None)
        learner = learner or GradientLearner(strategies=self.parts)
        return Watched(learner=learner, detector=self.detector) if self.detector else learner
