"""Summaries of a matrix of scores in which higher is better. One that has no meaning is left out."""

import numpy as np


def matrix_metrics(matrix: np.ndarray, untrained: np.ndarray, visited: np.ndarray) -> dict[str, float]:
    """From `matrix` [after visit, on context], where visit i was to context `visited[i]`."""
    rows, visits = np.arange(len(visited))[:, None], len(visited)
    contexts, first = np.unique(visited, return_index=True)
    latest = visits - 1 - np.unique(visited[::-1], return_index=True)[1]
    matrix, untrained, learned = matrix[:, contexts], untrained[contexts], rows >= first
    column, final = np.arange(len(contexts)), matrix[-1]
    metrics = {"average_incremental": matrix.mean(1, where=learned).mean()}
    if len(contexts) > 1:
        old, later = latest < visits - 1, first > 0
        peak = matrix[:-1].max(0, where=learned[:-1], initial=-np.inf)
        metrics["forgetting"] = (peak - final)[old].mean()
        metrics["backward_transfer"] = (final - matrix[latest, column])[old].mean()
        metrics["forward_transfer"] = (matrix[first - 1, column] - untrained)[later].mean()
    return metrics


def anytime_metrics(
    scores: np.ndarray, steps: np.ndarray, every: int, visited: np.ndarray, stops: np.ndarray
) -> dict[str, float]:
    """From `scores` [test, context], taken at `steps` of a stream whose visits end at `stops`."""
    contexts, first = np.unique(visited, return_index=True)
    scores, begun = scores[:, contexts], steps[:, None] > np.r_[0, stops][first]
    metrics = {}
    if (periodic := (steps > 0) & (steps % every == 0)).any():
        metrics["anytime"] = scores[periodic].mean(1, where=begun[periodic]).mean()
    old = (steps[:, None] > stops[first]) & (visited[np.searchsorted(stops, steps)][:, None] != contexts)
    lowest = scores.min(0, where=old, initial=np.inf)
    if old.any():
        metrics["lowest_old"] = lowest[old.any(0)].mean()
    # The last test within each context's first visit shows how well it had been learned.
    learned = np.searchsorted(steps, stops[first], side="right") - 1
    column = np.arange(len(contexts))
    if (known := old.any(0) & begun[learned, column]).any():
        metrics["stability_gap"] = (scores[learned, column] - lowest)[known].mean()
    return metrics


def naive_baselines(y: np.ndarray, regression: bool) -> dict[str, float]:
    """Repeating the previous row's label, and always giving the commonest label or the mean target."""
    if len(y) < 2:
        return {}
    if regression:
        y = y.astype(np.float64)
        return {"last_value_rmse": np.sqrt(np.mean(np.diff(y) ** 2)), "mean_value_rmse": y.std()}
    return {
        "last_label_accuracy": np.mean(y[1:] == y[:-1]),
        "majority_accuracy": np.bincount(y).max() / len(y),
    }


def alarm_delays(alarms: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """For the first alarm from one drift's onset to the next, the updates since; NaN for a false alarm."""
    drift = np.searchsorted(onsets, alarms)
    return np.where(np.diff(drift, prepend=0) > 0, alarms - np.pad(onsets, (1, 0))[drift], np.nan)
