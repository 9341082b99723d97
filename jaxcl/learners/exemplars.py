"""Memories that take their examples when a task ends."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import PositiveInt

from jaxcl import randomness
from jaxcl.batch import Problem
from jaxcl.learners.learner import Need
from jaxcl.learners.memory import Candidates, Memory, Stored

# A larger task is sampled first, so that the work at a boundary is bounded.
LEAST_CANDIDATES = 16_384


class EndOfTask(Memory):
    """Equally many examples of each label of each finished task, drawn at random.

    A task's examples are ranked within their label, and the memory keeps the best ranks of all tasks.
    """

    per_task: PositiveInt | Literal["equal"] | None = None
    """The most that one task adds; "equal" is capacity / tasks."""

    def requirements(self) -> set[Need]:
        return {"boundaries", "task_in_training"} if self.per_task == "equal" else {"boundaries"}

    def empty_ledger(self, problem: Problem) -> Array:
        return jnp.full(self.capacity, jnp.inf, jnp.float32)

    def consolidate(
        self, stored: Stored, sample: Callable[[int], Candidates], problem: Problem, key: Array
    ) -> Stored:
        new, quota = sample(max(LEAST_CANDIDATES, 4 * self.capacity)), self.quota(problem)
        if problem.regression:
            new = new._replace(y=jnp.zeros(len(new.y), jnp.int32))
        # A random fraction settles ties, so that no label or task is favoured.
        rank = self.ranks(new, stored.ledger, problem) + 0.5 * randomness.uniform(key, jnp.arange(len(new.y)))
        rank = jnp.where(new.real, rank, jnp.inf).astype(jnp.float32)
        best = jnp.argsort(rank)[:quota]
        merged = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new[best]]),
            (stored.handles, stored.ledger),
            (new.handles, rank),
        )
        kept = jnp.argsort(merged[1])[: self.capacity]
        handles, rank = jax.tree.map(lambda leaf: leaf[kept], merged)
        return Stored(handles, jnp.isfinite(rank).sum(dtype=jnp.int32), rank)

    def quota(self, problem: Problem) -> int:
        if self.per_task == "equal":
            return max(self.capacity // (problem.tasks or 1), 1)
        return self.per_task or self.capacity

    def ranks(self, new: Candidates, held: Array, problem: Problem) -> Array:
        """Each candidate's place among those of its label. They come in random order."""
        label = jnp.where(new.real, new.y, problem.outputs)
        order = jnp.argsort(label, stable=True)
        place = jnp.arange(len(order)) - jnp.searchsorted(label[order], label[order])
        return jnp.zeros_like(place).at[order].set(place)


class TaskSample(EndOfTask):
    """Equally many examples of each finished task, drawn at random whatever their labels."""

    def ranks(self, new: Candidates, held: Array, problem: Problem) -> Array:
        return jnp.cumsum(new.real) - 1


class Herding(EndOfTask):
    """The same shares, but each next example brings its label's mean feature closest to that of the task.

    Welling 2009, as iCaRL uses it: on features of unit length.
    """

    def ranks(self, new: Candidates, held: Array, problem: Problem) -> Array:
        features, rows, labels = unit_length(new.features()), len(new.y), problem.outputs
        mean, _ = label_means(features, new.y, new.real, labels)

        def wanted(loop: tuple[Array, Array, Array]) -> Array:
            turn, rank, _ = loop
            taken = jnp.isfinite(rank).sum()
            return (taken < jnp.minimum(self.quota(problem), new.real.sum())) & (
                (taken + (held < turn).sum() < self.capacity) & (turn < rows)
            )

        def take_one_of_each_label(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            turn, rank, total = loop
            free = new.real & jnp.isinf(rank)
            miss = jnp.where(free, jnp.square(((turn + 1) * mean - total)[new.y] - features).sum(-1), jnp.inf)
            is_best = free & (miss == jax.ops.segment_min(miss, new.y, labels)[new.y])
            row = jax.ops.segment_min(jnp.where(is_best, jnp.arange(rows), rows), new.y, labels)
            total += features.at[row].get(mode="fill", fill_value=0)
            return turn + 1, rank.at[row].set(turn, mode="drop"), total

        start = (jnp.float32(0), jnp.full(rows, jnp.inf, jnp.float32), jnp.zeros_like(mean))
        return lax.while_loop(wanted, take_one_of_each_label, start)[1]


def unit_length(features: Array) -> Array:
    return features / jnp.maximum(jnp.linalg.norm(features, axis=-1, keepdims=True), 1e-12)


def label_means(features: Array, y: Array, real: Array, labels: int) -> tuple[Array, Array]:
    """The mean of each label's real rows, and their number."""
    counts = jax.ops.segment_sum(real.astype(jnp.int32), y, labels)
    sums = jax.ops.segment_sum(jnp.where(real[:, None], features, 0), y, labels)
    return sums / jnp.maximum(counts, 1)[:, None], counts
