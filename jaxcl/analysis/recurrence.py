"""Which stretches between drifts are the same context."""

import numpy as np

from jaxcl.analysis.scan import BLOCKS, block_edges, compare
from jaxcl.analysis.series import Series

DIFFERENT = 0.01


def contexts_of(series: Series, visits: list[tuple[int, int]]) -> list[int]:
    """A visit returns to the nearest earlier context if that is much nearer than the one it has just left,
    and no test tells them apart."""
    path, longest = [0], [visits[0]]
    for visit in visits[1:]:
        distances = [_squared_distance(series, visit, other) for other in longest]
        nearest = int(np.argmin(distances))
        if (
            distances[nearest] < distances[path[-1]] / 3
            and nearest != path[-1]
            and _alike(series, visit, longest[nearest])
        ):
            longest[nearest] = max(longest[nearest], visit, key=np.ptp)
            path.append(nearest)
        else:
            path.append(len(longest))
            longest.append(visit)
    return path


def _squared_distance(series: Series, one: tuple[int, int], other: tuple[int, int]) -> float:
    """From two halves of each, whose noise is independent, so that it adds nothing on average."""
    halves = ((first, (first + stop) // 2, stop) for first, stop in (one, other))
    means = [np.diff(series.sums[list(each)], axis=0) / np.diff(each).clip(1)[:, None] for each in halves]
    early, late = means[0] - means[1]
    return early @ late


def _alike(series: Series, *visits: tuple[int, int]) -> bool:
    # The ends may hold a little of the neighbouring contexts.
    inner = [(first + (stop - first) // 10, stop - (stop - first) // 10) for first, stop in visits]
    edges = [block_edges(series, *each, BLOCKS // 2) for each in inner]
    sums = np.concatenate([np.diff(series.sums[each], axis=0) for each in edges])
    return compare(series, sums, np.concatenate([np.diff(each) for each in edges]))[0] > DIFFERENT
