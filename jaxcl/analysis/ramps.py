"""The place and length of one drift, by least squares."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxcl.analysis.series import Series, long_run_variance

GRID = 48
# Twice the log of the likelihood ratio by which a ramp must beat a jump, and the fewest rows that it spans.
GRADUAL_EVIDENCE, GRADUAL_ROWS = 8, 20


class Ramp(NamedTuple):
    """The new context's share rises from cell `first` to cell `last`. A jump has them equal."""

    first: int
    last: int

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2

    def share(self, cells: np.ndarray) -> np.ndarray:
        return ((cells - self.first + 1) / (self.last - self.first + 1)).clip(0, 1)


def fit(series: Series, first: int, stop: int, guess: float) -> tuple[Ramp, Ramp]:
    """The best ramp within a stretch; and the same if it is clearly gradual, or else the best jump."""
    count, cut = stop - first, int(np.clip(guess, first + 1, stop - 1)) - first
    sums = series.sums[first : stop + 1] - series.sums[first]
    sums -= np.outer(np.arange(count + 1), sums[-1] / count)
    # A family that shows nothing at the guess would only add noise.
    signal, weights = sums[cut] ** 2 / (cut * (1 - cut / count)), np.zeros(sums.shape[1])
    for family in series.families:
        weights[family] = max(1 - series.noise[family].sum() / (signal[family].sum() + 1e-12), 0.01)
    sums *= np.sqrt(weights)

    places = np.arange(1, count)
    jumps = np.einsum("cf,cf->c", sums[1:-1], sums[1:-1]) / (places * (1 - places / count))
    jump = Ramp(*[int(places[jumps.argmax()])] * 2)
    ramp, gain = _best_ramp(np.cumsum(sums, 0))
    ramp = ramp if gain > jumps.max() else jump

    direction = sums[ramp.first : ramp.last + 1].mean(0)
    noise = _noise(series, sums @ direction / (np.linalg.norm(direction) + 1e-12))
    width = ramp.last - ramp.first
    is_long = width > max(2, series.shortest) and series.rows(width) >= GRADUAL_ROWS
    chosen = ramp if is_long and gain - jumps.max() > GRADUAL_EVIDENCE * noise else jump
    return Ramp(first + ramp.first, first + ramp.last), Ramp(first + chosen.first, first + chosen.last)


def advantage_of_two(series: Series, first: int, stop: int, left: Ramp, right: Ramp) -> float:
    """Twice the log of their likelihood ratio to the best single ramp, along the change from end to end."""
    means, cells = np.diff(series.sums[first : stop + 1], axis=0), np.arange(first, stop)
    means -= means.mean(0)
    trend, values = left.share(cells) + right.share(cells), np.zeros(len(cells))
    # A direction that was fitted to a cell's own noise would favour the two.
    for fold in (cells // series.shortest % 2 == each for each in (0, 1)):
        values[fold] = means[fold] @ ((trend - trend.mean()) * ~fold @ means)
    values -= values.mean()
    basis = np.stack([np.ones(len(cells)), left.share(cells), right.share(cells)], 1)
    two = values @ basis @ np.linalg.lstsq(basis, values)[0]
    sums = np.pad(values.cumsum(), (1, 0))
    # Where contexts mix, the noise is greater.
    noise = max(_noise(series, sums), _noise(series, sums[left.first - first : right.last - first + 1]))
    return (two - _best_ramp(sums.cumsum()[:, None])[1]) / noise


def _noise(series: Series, sums: np.ndarray) -> float:
    return long_run_variance(sums, series.shortest) + 1e-12


def _best_ramp(twice_summed: np.ndarray) -> tuple[Ramp, float]:
    """On ever finer grids. A ramp is the mean of the jumps within it, hence the second sum."""
    count = len(twice_summed) - 1
    ends, reach = [count // 2] * 2, count / 2
    while True:
        firsts, lasts = (
            np.unique(np.linspace(end - reach, end + reach, GRID + 1).round().clip(1, count - 1).astype(int))
            for end in ends
        )
        width, after = np.maximum(lasts - firsts[:, None] + 1, 1), count - lasts - 1
        spread = (width + 1) * (2 * width + 1) / (6 * width) + after - ((width + 1) / 2 + after) ** 2 / count
        gains = cdist(twice_summed[firsts - 1], twice_summed[lasts], "sqeuclidean") / (width**2 * spread)
        gains[lasts < firsts[:, None]] = -1
        best = np.unravel_index(gains.argmax(), gains.shape)
        ends = [int(firsts[best[0]]), int(lasts[best[1]])]
        if 2 * reach <= GRID:
            return Ramp(*ends), gains.max()
        reach *= 4 / GRID
