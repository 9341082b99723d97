"""Cross-fitted classifier two-sample tests between the rows before and after a drift."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl.analysis.features import DIMENSIONS, FITTED_ROWS, whitening
from jaxcl.analysis.rows import Rows
from jaxcl.control import compiled, power_of_two
from jaxcl.losses import cross_entropy

SIDE_ROWS, MOST_BLOCKS = 4096, 32
HIDDEN, STEPS, BATCH = 64, 300, 128
SURE = 2.5


class Evidence(NamedTuple):
    size: float
    score: float
    """In standard errors."""

    @property
    def sure(self) -> bool:
        return self.score > SURE


@dataclass(frozen=True)
class Sides:
    """Rows from before and after. Every row is judged by a model that was fitted on the other fold."""

    x: np.ndarray
    y: np.ndarray
    after: np.ndarray
    block: np.ndarray
    """Stretches of time, so that autocorrelation neither links the folds nor shrinks the errors."""
    labels: int

    @classmethod
    def of(cls, rows: Rows, before: tuple[int, int], after: tuple[int, int], shortest: float) -> "Sides":
        numbers, blocks = [], []
        for side, (first, stop) in enumerate((before, after)):
            numbers.append(rows.spread(first, stop, SIDE_ROWS))
            count = 2 * int(np.clip((stop - first) / shortest, 2, MOST_BLOCKS) // 2)
            blocks.append(side * MOST_BLOCKS + (numbers[-1] - first) * count // (stop - first))
        x, block = rows.x(np.concatenate(numbers)), np.concatenate(blocks)
        x = whitening(x[:: -(-len(x) // FITTED_ROWS)], is_image=rows.is_image)(x)
        labels, y = np.unique(rows.y[np.concatenate(numbers)], return_inverse=True)
        return cls(x, y, block >= MOST_BLOCKS, block, len(labels))

    def counts(self, groups: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        """[side, group]"""
        sides = (~self.after & among, self.after & among)
        return np.stack([np.bincount(groups[side], minlength=self.labels) for side in sides])

    def shares(self, groups: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        counts = self.counts(groups, among)
        return counts / np.maximum(counts.sum(1, keepdims=True), 1)

    def balanced(self, groups: np.ndarray, share: np.ndarray | float) -> np.ndarray:
        """Weights under which each group has the same share on both sides."""
        weight = (share / np.maximum(self.counts(groups), 1))[self.after.astype(int), groups]
        return weight / weight.sum()

    @property
    def plain(self) -> np.ndarray:
        return self.balanced(np.zeros_like(self.y), 1)

    def shift(self, groups: np.ndarray) -> Evidence:
        """The total variation between the sides' shares of the groups."""
        leaning = np.zeros(len(groups))
        for fold in (self.block % 2 == 0, self.block % 2 == 1):
            before, after = self.shares(groups, ~fold)
            leaning[fold] = ((after - before) / (after + before + 1e-3))[groups[fold]]
        return Evidence(
            np.abs(np.diff(self.shares(groups), axis=0)).sum() / 2, self._score(leaning, self.plain)
        )

    def side_logits(self, groups: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Of being after the drift, given the input and its group."""
        return self._outputs(groups, weight, self.after)[np.arange(len(groups)), groups]

    def label_guesses(self, weight: np.ndarray) -> np.ndarray:
        """By a model of the rows that have weight."""
        return self._outputs(self.y, weight, None)[:, : self.labels].argmax(1)

    def separation(self, logits: np.ndarray, weight: np.ndarray) -> Evidence:
        """Twice the accuracy less one, which is at most the total variation between the sides."""
        size = weight @ (np.sign(logits) * np.where(self.after, 1, -1))
        return Evidence(max(size, 0), self._score(np.tanh(logits / 2), weight))

    def mean(self, values: np.ndarray, weight: np.ndarray) -> Evidence:
        size = np.average(values, weights=weight)
        return Evidence(size, size * weight.sum() / self._error(weight * (values - size)))

    def _score(self, leaning: np.ndarray, weight: np.ndarray) -> float:
        parts = weight * (leaning - weight @ leaning) * np.where(self.after, 1, -1)
        # The folds' results may be fully correlated, since each was fitted on the other.
        return parts.sum() / (2**0.5 * self._error(parts))

    def _error(self, parts: np.ndarray) -> float:
        """The standard error of their sum: by blocks, but no less than for independent rows."""
        sizes = np.bincount(self.block)
        side_means = np.bincount(self.after, parts) / np.bincount(self.after)
        by_block = np.bincount(self.block, parts) - sizes * side_means[np.arange(len(sizes)) // MOST_BLOCKS]
        blocks = int(np.count_nonzero(sizes))
        return float(max(by_block @ by_block * blocks / max(blocks - 2, 1), parts @ parts, 1e-18) ** 0.5)

    def _outputs(self, groups: np.ndarray, weight: np.ndarray, after: np.ndarray | None) -> np.ndarray:
        rng, fold, spare = np.random.default_rng(0), self.block % 2, 2 * SIDE_ROWS - len(groups)
        # A fold with no weight at all is drawn evenly.
        chances = [np.where(fold != each, weight + 1e-30, 0) for each in (0, 1)]
        picks = np.stack([rng.choice(len(fold), (STEPS, BATCH), p=each / each.sum()) for each in chances])
        x = np.pad(self.x, ((0, spare), (0, DIMENSIONS - self.x.shape[1])))
        targets = jax.tree.map(lambda column: np.pad(column, (0, spare)), (groups, after))
        outputs = _fit(max(power_of_two(self.labels), 16), x, *targets, picks)
        return np.asarray(outputs)[fold, np.arange(len(fold))]


@compiled(static_argnums=0)
def _fit(outputs: int, x: Array, groups: Array, after: Array | None, picks: Array) -> Array:
    """[fold, row, output] of a small network: the labels' logits, or with `after` that of each group."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, STEPS), weight_decay=0.5)
    hidden = jax.random.normal(jax.random.key(0), (DIMENSIONS, HIDDEN), jnp.float32) / DIMENSIONS**0.5
    start = (
        hidden,
        *(jnp.zeros(shape, jnp.float32) for shape in (HIDDEN, (HIDDEN, outputs + 1), outputs + 1)),
    )

    def network(weights: tuple[Array, ...], x: Array) -> Array:
        logits = jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
        # The last output adds to all, so that a change which all groups share is learned from all rows.
        return logits[:, :-1] + logits[:, -1:]

    def loss(weights: tuple[Array, ...], rows: Array) -> Array:
        logits = network(weights, x[rows])
        if after is None:
            return cross_entropy(logits, groups[rows]).mean()
        own = (logits * jax.nn.one_hot(groups[rows], outputs)).sum(1)
        return optax.sigmoid_binary_cross_entropy(own, after[rows]).mean()

    def step(carried: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], None]:
        update, state = optimizer.update(jax.grad(loss)(carried[0], rows), carried[1], carried[0])
        return (optax.apply_updates(carried[0], update), state), None

    def fitted(own: Array) -> Array:
        (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), own)
        return network(weights, x)

    return jax.vmap(fitted)(picks)
