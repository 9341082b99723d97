"""A method: the parts that make up one learner, and its own training settings."""

from typing import Any

from pydantic import InstanceOf

from jaxcl.errors import InputError
from jaxcl.learners.bandit import Bandit, Policy
from jaxcl.learners.baselines import Joint
from jaxcl.learners.detectors import Detector
from jaxcl.learners.gradient import GradientLearner
from jaxcl.learners.learner import Learner
from jaxcl.learners.meta import Meta, MetaLearned
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.train import Train
from jaxcl.learners.watched import Watched
from jaxcl.options import Options, Sweep

Part = Strategy | Learner | Policy


class Method(Options):
    """Strategies to compose, or one learner of its own: `Method(Replay(), EWC(), train=Train(...))`."""

    parts: tuple[Any, ...]
    train: Train | None = None
    """Settings that replace those of the experiment's `train`."""
    detector: InstanceOf[Detector] | None = None
    """Gives the boundaries in place of the scenario."""
    meta: InstanceOf[Meta] | None = None
    """Meta-trains on the scenario's support contexts before the stream begins."""

    def __init__(self, /, *parts: Part | Sweep, **options: Any) -> None:
        super().__init__(**{"parts": parts} | options)

    def check(self) -> None:
        for part in self.parts:
            if not isinstance(part, Part):
                raise InputError(f"A method is made of strategies, such as jaxcl.Replay(); got {part!r:.80}.")
            if isinstance(part, Learner) and len(self._learning_parts) > 1:
                raise InputError(f"{type(part).__name__} is a learner of its own and takes no other parts.")
        if self.joint and (self.detector or self.meta):
            other = "detector" if self.detector else "meta"
            raise InputError(f"joint does not meet the stream in order, so it takes no {other}. Remove one.")
        if len(self.policies) > 1:
            raise InputError("A method acts by one policy, and this has several. Keep one.")
        if self.policies and self.meta:
            raise InputError("A reward has no gradient, so a policy cannot be meta-trained. Remove meta.")
        if self.policies and (part := self._core().requirements(Train()).get("classes")):
            raise InputError(f"{part} needs the labels, and a policy sees only rewards. Remove one.")

    @classmethod
    def of(cls, entry: Any) -> "Method":
        """From a method, one part or a list of parts."""
        if isinstance(entry, cls):
            return entry
        return cls(*entry) if isinstance(entry, list | tuple) else cls(entry)

    @property
    def joint(self) -> bool:
        return any(isinstance(part, Joint) for part in self.parts)

    def learner(self) -> Learner:
        """A detector lies within the policy, where it cannot see the labels either."""
        learner = self._core()
        if self.detector:
            learner = Watched(learner=learner, detector=self.detector)
        for policy in self.policies:
            learner = Bandit(learner=learner, policy=policy)
        return MetaLearned(learner=learner, meta=self.meta) if self.meta else learner

    def _core(self) -> Learner:
        learner = next((part for part in self.parts if isinstance(part, Learner)), None)
        return learner or GradientLearner(strategies=self._learning_parts)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return tuple(part for part in self.parts if isinstance(part, Policy))

    @property
    def _learning_parts(self) -> tuple[Any, ...]:
        return tuple(part for part in self.parts if not isinstance(part, Policy))
