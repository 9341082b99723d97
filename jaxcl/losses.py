"""The criteria: losses per row, and the masks and means that go with them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

# Finite, because -inf turns into NaN when it meets a zero.
MASKED_LOGIT = -1e30


class Criterion(NamedTuple):
    """A loss for each row: `scale` times a mix of the losses below."""

    scale: Any
    mix: Any


class ActionValue(NamedTuple):
    """The criterion of rows whose y is an action, for outputs that estimate each action's reward."""

    reward: Any

    def losses(self, values: Array, action: Array) -> Array:
        return jnp.square(at_label(values, action) - self.reward)


class PolicyObjective(NamedTuple):
    """The same for outputs that are a policy's logits."""

    reward: Any
    baseline: Any
    chance: Any
    """With which the action was taken."""
    entropy: Any
    """The weight of the bonus for exploring."""

    def losses(self, logits: Array, action: Array) -> Array:
        log_policy = jax.nn.log_softmax(logits)
        taken = at_label(log_policy, action)
        # 1 for a fresh draw from the policy. It fades rows that the policy has since turned away from.
        ratio = jax.lax.stop_gradient(jnp.minimum(jnp.exp(taken) / jnp.maximum(self.chance, 1e-30), 1))
        entropy = -(jnp.exp(log_policy) * jnp.where(logits > MASKED_LOGIT, log_policy, 0)).sum(-1)
        return -ratio * (self.reward - self.baseline) * taken - self.entropy * entropy


Feedback = ActionValue | PolicyObjective
# What the first columns of a criterion's mix stand for under reward feedback.
BANDIT_CRITERIA = ("explore", "exploit")


def at_label(values: Array, y: Array) -> Array:
    return jnp.where(_is_label(values, y), values, 0).sum(-1)


def cross_entropy(logits: Array, y: Array) -> Array:
    return -at_label(jax.nn.log_softmax(logits), y)


def brier(logits: Array, y: Array) -> Array:
    return jnp.square(jax.nn.softmax(logits) - _is_label(logits, y)).sum(-1)


def hinge(logits: Array, y: Array) -> Array:
    margin = at_label(logits, y) - restrict(logits, ~_is_label(logits, y)).max(-1)
    return jax.nn.relu(1 - margin)


def squared(outputs: Array, y: Array) -> Array:
    return jnp.square(outputs[..., 0] - y)


def absolute(outputs: Array, y: Array) -> Array:
    return jnp.abs(outputs[..., 0] - y)


def huber(outputs: Array, y: Array) -> Array:
    return optax.huber_loss(outputs[..., 0], y)


# The first of each is the default.
CLASSIFICATION_LOSSES = {"cross_entropy": cross_entropy, "brier": brier, "hinge": hinge}
REGRESSION_LOSSES = {"squared": squared, "absolute": absolute, "huber": huber}


def row_losses(logits: Array, y: Array, criterion: Criterion | Feedback | None) -> Array:
    if isinstance(criterion, Feedback):
        return criterion.losses(logits, y)
    losses = list(
        (REGRESSION_LOSSES if jnp.issubdtype(y.dtype, jnp.floating) else CLASSIFICATION_LOSSES).values()
    )
    if criterion is None:
        return losses[0](logits, y)
    each = jnp.stack([loss(logits, y) for loss in losses], axis=-1)
    return criterion.scale * (criterion.mix * each).sum(-1)


def restrict(logits: Array, active: Array | None) -> Array:
    """Logits with the inactive outputs out of the running, whatever they held."""
    return logits if active is None else jnp.where(active, logits, MASKED_LOGIT)


def ranked_last(logits: Array, known: Array) -> Array:
    """Logits in which a label that was never learned comes just below the others, so its loss is finite."""
    lowest = jnp.where(known.any(), logits.min(-1, keepdims=True, where=known, initial=jnp.inf), 1)
    return jnp.where(known, logits, lowest - 1 - 1e-6 * jnp.abs(lowest))


def masked_mean(values: Array, weight: Array) -> Array:
    """The weighted mean. A row of weight 0 counts for nothing, even when it is NaN."""
    total = weight.sum()
    return (jnp.where(weight != 0, values, 0) * weight).sum() / jnp.where(total > 0, total, 1)


def _is_label(logits: Array, y: Array) -> Array:
    return y[..., None] == jnp.arange(logits.shape[-1])
