"""Learners, and the strategies that the gradient learner composes."""

from jaxcl.learners.baselines import Finetune, Joint
from jaxcl.learners.ewc import EWC
from jaxcl.learners.learner import Learner
from jaxcl.learners.multi_head import MultiHead
from jaxcl.learners.replay import Replay
from jaxcl.learners.strategy import Strategy

METHODS: dict[str, type[Strategy | Learner]] = {
    "finetune": Finetune,
    "joint": Joint,
    "replay": Replay,
    "ewc": EWC,
    "multi_head": MultiHead,
}
