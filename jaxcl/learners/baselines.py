"""The lower and the upper bound."""

from jaxcl.learners.strategy import Strategy


class Finetune(Strategy):
    """Plain training on the stream, with nothing against forgetting."""


class Joint(Strategy):
    """The upper bound: the same rows and number of steps, with all contexts shuffled together."""
