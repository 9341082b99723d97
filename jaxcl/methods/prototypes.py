"""Classifiers from running means, with no gradients and no model."""

import math
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl.batch import Inputs
from jaxcl.control import by_lapack
from jaxcl.learners.exemplars import label_means
from jaxcl.learners.learner import Arrival, Learner, Need, Predictor, World
from jaxcl.losses import ranked_last


class Moments(NamedTuple):
    counts: Array
    means: Array
    scatter: Array
    """The sum over examples of (x − its label's mean)(x − its label's mean)ᵀ, or only its trace."""


class NearestMean(Learner):
    """Predicts the label whose mean input is nearest. Each example counts once.

    The logits are −‖x − μ‖² / 2σ², with σ² the variance within labels. Mensink et al. 2013.
    """

    needs: ClassVar[set[Need]] = {"classes"}

    def init(self, world: World) -> Moments:
        labels, features = world.problem.outputs, math.prod(world.problem.input_shape)
        means = jnp.zeros((labels, features), jnp.float32)
        return Moments(jnp.zeros(labels, jnp.int32), means, self._scatter(means))

    def step(self, state: Moments, arrival: Arrival, world: World) -> tuple[Moments, None]:
        """The update of Chan et al. 1979, which sums squares and so cannot cancel."""
        x, y = arrival.batch.x.reshape(len(arrival.fresh), -1), arrival.batch.y
        means, counts = label_means(x, y, arrival.fresh, world.problem.outputs)
        share = counts / jnp.maximum(state.counts + counts, 1)
        moved = state.means + share[:, None] * (means - state.means)
        # Each row carries an equal part of the scatter that its label's old examples gain.
        gained = jnp.sqrt(state.counts / jnp.maximum(counts, 1))[:, None] * (moved - state.means)
        deviations = jnp.where(
            jnp.tile(arrival.fresh, 2)[:, None], jnp.concatenate([x - moved[y], gained[y]]), 0
        )
        return Moments(state.counts + counts, moved, state.scatter + self._scatter(deviations)), None

    def predictor(self, state: Moments, world: World) -> Predictor:
        known = state.counts > 0
        # Centring keeps a large common offset from drowning the differences.
        centre = state.means.mean(0, where=known[:, None] | ~known.any())
        offsets = state.means - centre
        weights = self._times_precision(state, offsets)
        return jax.tree_util.Partial(_discriminant, centre, weights, -(weights * offsets).sum(-1) / 2, known)

    def _scatter(self, deviations: Array) -> Array:
        return jnp.square(deviations).sum()

    def _times_precision(self, state: Moments, vectors: Array) -> Array:
        variance = state.scatter / jnp.maximum(state.counts.sum(), 1) / vectors.shape[1]
        return vectors / jnp.where(variance > 0, variance, 1)


class StreamingLDA(NearestMean):
    """Linear discriminant analysis with running means and one running covariance Σ within labels.

    The logits are −(x − μ)ᵀ Λ (x − μ) / 2, with Λ = ((1 − shrinkage) Σ + shrinkage I)⁻¹. Hayes and Kanan
    2020, "Lifelong machine learning with deep streaming linear discriminant analysis".
    """

    shrinkage: Annotated[float, Field(gt=0, le=1)] = 1e-4

    def _scatter(self, deviations: Array) -> Array:
        return jnp.matmul(deviations.T, deviations, precision="highest")

    def _times_precision(self, state: Moments, vectors: Array) -> Array:
        covariance = (1 - self.shrinkage) * state.scatter / jnp.maximum(state.counts.sum(), 1)
        # On large features the shrinkage would vanish in rounding, and the matrix be singular.
        covariance += jnp.diag(jnp.maximum(self.shrinkage, 1e-5 * jnp.diag(covariance)))
        with jax.default_matmul_precision("highest"):
            return by_lapack(
                lambda a, b: jax.scipy.linalg.solve(a, b, assume_a="pos"), covariance, vectors.T
            ).T


def _discriminant(centre: Array, weights: Array, biases: Array, known: Array, inputs: Inputs) -> Array:
    x = inputs.x.reshape(len(inputs.x), -1) - centre
    return ranked_last(jnp.matmul(x, weights.T, precision="highest") + biases, known)
