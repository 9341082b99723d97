"""Ways to act and to learn under reward feedback. Any strategy that needs no labels composes with them."""

from typing import Annotated

import jax
from jax import Array
from pydantic import Field, NonNegativeFloat

from jaxcl.learners.bandit import Policy, greedy
from jaxcl.losses import ActionValue, PolicyObjective


class EpsilonGreedy(Policy):
    """Takes the action of the highest estimated reward, or with chance ε any valid one.

    L = (Q(x, a) − r)² for the action a that was taken. Sutton and Barto 2018, chapter 2.
    """

    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.1

    def exploration(self, logits: Array, valid: Array) -> Array:
        return (1 - self.epsilon) * greedy(logits) + self.epsilon * valid / valid.sum(-1, keepdims=True)

    def feedback(self, reward: Array, baseline: Array, chance: Array, exploring: Array) -> ActionValue:
        return ActionValue(reward)


class PolicyGradient(Policy):
    """Draws actions from the softmax π of its logits, and follows the gradient of the expected reward.

    L = −min(1, π(a) / μ) (r − b) log π(a) − entropy × H(π), where μ is the chance that a had when it was
    taken and b the mean reward until then. Williams 1992, with a truncated weight for replayed rows.
    """

    entropy: NonNegativeFloat = 0.05
    """The bonus that keeps the policy exploring."""

    def exploration(self, logits: Array, valid: Array) -> Array:
        return jax.nn.softmax(logits)

    def feedback(self, reward: Array, baseline: Array, chance: Array, exploring: Array) -> PolicyObjective:
        return PolicyObjective(reward, baseline, chance, self.entropy * exploring)
