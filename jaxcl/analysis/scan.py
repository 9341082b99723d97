"""The test of whether a stretch of the series holds any drift.

It compares every interval of blocks with the rest, as circular binary segmentation does (Olshen et al.
2004), and the largest difference with the largest after shuffling the blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.analysis.series import Series
from jaxcl.control import compiled

BLOCKS, FEWEST_BLOCKS = 128, 8
SHUFFLES, AT_ONCE = 400, 25
TAIL = 0.1
ENOUGH_EXCEEDING = 6


class Finding(NamedTuple):
    chance: float
    """Of so large a difference anywhere in the stretch, had it no drift."""
    cuts: list[int]


def block_edges(series: Series, first: int, stop: int, most: int = BLOCKS) -> np.ndarray:
    blocks = max(min((stop - first) // series.shortest, most), 1)
    return np.linspace(first, stop, blocks + 1).round().astype(int)


def scan(
    series: Series, first: int, stop: int, trend: Callable[[np.ndarray], np.ndarray] | None = None
) -> Finding:
    """`trend` maps cells to a shape that is taken out first."""
    edges = block_edges(series, first, stop)
    shape = None if trend is None else np.add.reduceat(trend(np.arange(first, stop)), edges[:-1] - first)
    chance, interval = compare(series, np.diff(series.sums[edges], axis=0), np.diff(edges), shape)
    return Finding(chance, [int(edges[at]) for at in interval if 0 < at < len(edges) - 1])


def compare(
    series: Series, sums: np.ndarray, sizes: np.ndarray, trend: np.ndarray | None = None
) -> tuple[float, tuple[int, ...]]:
    """For blocks of so many cells, the chance and the ends of the interval that stands out most."""
    if (count := len(sizes)) < FEWEST_BLOCKS:
        return 1.0, ()
    basis = np.stack([sizes] if trend is None else [sizes, trend], 1) / np.sqrt(sizes)[:, None]
    blocks = sums / np.sqrt(sizes)[:, None]
    fitting = basis @ np.linalg.pinv(basis)
    blocks -= fitting @ blocks
    # Leaving out each block's product with itself and its neighbours removes what autocorrelation adds.
    apart = np.abs(np.subtract.outer(np.arange(count), np.arange(count))) > 1
    products = np.zeros((len(series.families), BLOCKS, BLOCKS), np.float32)
    for family, own in zip(series.families, products, strict=True):
        pairs = blocks[:, family] @ blocks[:, family].T
        # Taking out a fit makes the blocks oppose each other, in the pattern of that fit.
        opposition = pairs[apart] @ fitting[apart] / (fitting[apart] @ fitting[apart])
        own[:count, :count] = apart * (pairs - opposition * fitting)

    rng, largest = np.random.default_rng(0), np.zeros((0, len(products)))
    while len(largest) < SHUFFLES:
        places, signs = np.tile(np.arange(count), (AT_ONCE, 1)), np.ones((AT_ONCE, count))
        # A mixture of two contexts varies more than either, so what a trend leaves has its signs flipped.
        drawn = slice(not len(largest), None)
        if trend is None:
            places[drawn] = rng.permuted(places[drawn], axis=1)
        else:
            signs[drawn] = rng.choice([-1, 1], signs[drawn].shape)
        padded = (np.pad(each, ((0, 0), (0, BLOCKS - count))).astype(np.float32) for each in (places, signs))
        values, first = jax.device_get(_differences(products, *padded, count))
        if not len(largest):
            intervals = first.reshape(len(products), -1).argmax(1)
        largest = np.concatenate([largest, values])
        observed, null = largest[0] / series.dependence.inflation(sizes.mean()), largest[1:]
        if (exceeding := (null >= observed).sum(0)).min() >= ENOUGH_EXCEEDING + 0.05 * len(null):
            break
    # The largest of many quadratic forms has an exponential tail, which reaches past what shuffles show.
    level = np.quantile(null, 1 - TAIL, axis=0)
    excess = (null - level).clip(0).mean(0) / TAIL + 1e-6
    surprise = np.where(
        observed > level,
        (observed - level) / excess - np.log(TAIL),
        -np.log1p(exceeding) + np.log1p(len(null)),
    )
    best = surprise.argmax()
    return min(len(products) * np.exp(-surprise[best]), 1.0), divmod(int(intervals[best]), BLOCKS)


@compiled()
def _differences(products: Array, places: Array, signs: Array, count: Array) -> tuple[Array, Array]:
    """The largest squared difference for each [order, family], and the first order's for each interval."""
    ends = jnp.arange(BLOCKS, dtype=jnp.float32)
    length = ends - ends[:, None]
    variance = jnp.where(
        (length > 1) & (length < count - 1) & (ends < count), length * (1 - length / count), jnp.inf
    )

    def in_order(place: Array, sign: Array) -> Array:
        before = ((place < ends[:, None]) - ends[:, None] / count) * sign
        with jax.default_matmul_precision("highest"):
            weighed = products @ before.T
            both, own = before @ weighed, (before.T * weighed).sum(1)
        return (own[:, :, None] + own[:, None, :] - 2 * both) / variance

    largest = jax.lax.map(lambda order: in_order(*order).max((1, 2)), (places, signs))
    return largest, in_order(places[0], signs[0])
