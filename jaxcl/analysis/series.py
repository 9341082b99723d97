"""The stream as a series of feature means, and how far its noise is autocorrelated."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcl.analysis.features import Cells

# Whatever outlasts one of so many parts of the stream counts as drift, not as autocorrelation.
FEWEST_BLOCKS = 40
# Autocorrelation shows between stretches of this many rows already. Rarer jumps do not.
ONSET_ROWS = 32
LEAST_LIKENESS = 0.1
CYCLES = 400


class Dependence(NamedTuple):
    reach: int
    """The longest stretch, in cells, whose mean still resembles its neighbour's; 0 if there is none."""
    dies_out: bool

    def inflation(self, block: float) -> float:
        """The variance of a long mean over what blocks of this length suggest, were the noise AR(1)."""
        return 1 + 0.3 * self.reach * (1 if self.dies_out else 2) / block


@dataclass(frozen=True)
class Series:
    """Each feature is scaled so that its noise has a long-run variance of at most about 1 a cell."""

    edges: np.ndarray
    sums: np.ndarray
    """[cells + 1, features]: running sums, from 0."""
    families: list[slice]
    noise: np.ndarray
    """[features]: that variance."""
    dependence: Dependence
    shortest: int
    """The fewest cells in a block that is nearly independent of all but its neighbours."""

    @property
    def length(self) -> int:
        return len(self.sums) - 1

    def rows(self, cells: float) -> float:
        return cells * self.edges[-1] / self.length

    def mean(self, first: int, stop: int) -> np.ndarray:
        return (self.sums[stop] - self.sums[first]) / (stop - first)


def series_of(cells: Cells) -> Series:
    values, length = np.concatenate(cells.means, 1), len(cells.edges) - 1
    sums = np.zeros((length + 1, values.shape[1]))
    np.cumsum(values - values[0], 0, out=sums[1:], dtype=np.float64)
    ends = np.cumsum([len(each) for each in cells.weights])
    families = [slice(end - len(each), end) for end, each in zip(ends, cells.weights, strict=True)]
    onset = max(min(ONSET_ROWS * length / cells.edges[-1], length / 200), 1)
    dependence = max(_dependence(sums[:, family], onset) for family in families)
    shortest = max(min(2 * dependence.reach, length // FEWEST_BLOCKS), 1)

    noise = long_run_variance(sums, shortest)
    # A feature that hardly ever varies must not be blown up.
    floor = np.concatenate([np.full(len(noise[each]), 0.3 * noise[each].mean()) for each in families])
    scale = np.concatenate(cells.weights) / np.sqrt(noise + floor + 1e-12)
    return Series(cells.edges, sums * scale, families, noise * scale**2, dependence, shortest)


def long_run_variance(sums: np.ndarray, block: int) -> Any:
    """That of a cell, from the differences between neighbouring blocks of some running sums."""
    squares = np.square(np.diff(sums[::block], 2, axis=0))
    return squares.mean(0) / (2 * block) if len(squares) else np.inf


def _dependence(sums: np.ndarray, onset: float) -> Dependence:
    """Follows the likeness of neighbouring stretches up from the shortest, until it fades or grows again."""
    reach, size, earlier, fell = 0, 1, 0.0, False
    while size <= len(sums) / FEWEST_BLOCKS:
        likeness, error = _likeness(np.diff(sums[::size], axis=0))
        # A short cycle, such as the day, hides for a while what lasts longer.
        may_be_hidden = reach > 0 and size < len(sums) / CYCLES
        if likeness > max(LEAST_LIKENESS, 0 if reach else 4 * error):
            # Drifts make long stretches alike too.
            if fell and likeness > earlier + 2 * error and not may_be_hidden:
                return Dependence(reach, True)
            reach, fell = size, likeness < earlier + 2 * error * (1 if fell else -1)
        elif (reach or 2 * size > onset) and not may_be_hidden:
            return Dependence(reach, True)
        size, earlier = 2 * size, likeness
    return Dependence(reach, False)


def _likeness(blocks: np.ndarray) -> tuple[float, float]:
    """The mean cosine of d − a and c − b over any four blocks in a row, and its standard error.

    It is 0 for independent blocks, and no single jump can move it far.
    """
    outer, inner = blocks[3:] - blocks[:-3], blocks[2:-1] - blocks[1:-2]
    both, first, second = (
        np.einsum("bf,bf->b", *each) for each in ((outer, inner), [outer] * 2, [inner] * 2)
    )
    cosines = both / (np.sqrt(first * second) + 1e-12)
    return cosines.mean(), cosines.std() / len(cosines) ** 0.5
