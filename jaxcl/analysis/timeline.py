"""A picture of a stream's drifts."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxcl.analysis.features import FAMILIES
from jaxcl.analysis.rows import Rows
from jaxcl.analysis.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS, MOST_LABELS, MOST_NAMED = 200, 10, 40


class Timeline(NamedTuple):
    edges: np.ndarray
    labels: list[str]
    shares: np.ndarray
    """[stretch, label]"""
    change: np.ndarray
    """[inner edge, family]: the squared difference between the stretches on either side, over its noise."""

    @classmethod
    def of(cls, rows: Rows, series: Series) -> "Timeline":
        cells = np.linspace(0, series.length, min(POINTS, len(rows.y) // 20) + 1).astype(int)
        edges, labels, y = series.edges[cells], rows.labels, rows.y
        if len(labels) > MOST_LABELS:
            common = np.sort(np.argsort(-np.bincount(y, minlength=len(labels)))[: MOST_LABELS - 1])
            y = np.where(np.isin(y, common), np.searchsorted(common, y), len(common))
            labels = [*(labels[each] for each in common), "all others"]
        counts = np.stack(
            [np.bincount(y[slice(*each)], minlength=len(labels)) for each in itertools.pairwise(edges)]
        )
        middle = np.arange(1, len(cells) - 1)
        first, at, stop = (cells[np.clip(middle + by, 0, len(cells) - 1)] for by in (-5, 0, 5))
        before, after = (
            (series.sums[b] - series.sums[a]) / (b - a)[:, None] for a, b in ((first, at), (at, stop))
        )
        squares = (after - before) ** 2 / (1 / (at - first) + 1 / (stop - at))[:, None]
        change = [squares[:, each].sum(1) / (series.noise[each].sum() + 1e-9) for each in series.families]
        return cls(edges, labels, counts / np.diff(edges)[:, None], np.stack(change, 1))

    def figure(self, drifts: Sequence[dict[str, Any]], visits: Sequence[dict[str, int]]) -> "Figure":
        from matplotlib.figure import Figure

        from jaxcl.plot.style import COLOURS, legend

        figure = Figure(figsize=(11, 6), layout="constrained")
        contexts, labels, change = figure.subplots(3, sharex=True, height_ratios=(1, 4, 4))
        for visit in visits:
            contexts.axvspan(
                visit["start"], visit["stop"], color=COLOURS[visit["context"] % len(COLOURS)], alpha=0.5, lw=0
            )
            if visit["stop"] - visit["start"] > self.edges[-1] / 50:
                contexts.text(
                    (visit["start"] + visit["stop"]) / 2, 0.5, visit["context"], ha="center", va="center"
                )
        contexts.set(yticks=[], ylabel="context", xlim=(0, self.edges[-1]))
        shares = np.vstack([self.shares, self.shares[-1]]).T
        areas = labels.stackplot(self.edges, shares, colors=COLOURS, step="post", lw=0)
        labels.set(ylim=(0, 1), ylabel="share of each label")
        change.set_prop_cycle(color=COLOURS)
        lines = change.plot(self.edges[1:-1], self.change)
        change.set(yscale="symlog", ylim=(0, None), ylabel="local change over noise", xlabel="row")
        for axes, handles, names in ((labels, areas, self.labels), (change, lines, FAMILIES)):
            legend(axes, handles, names)
            for drift in drifts:
                axes.axvline(drift["position"], color="black", lw=1)
                axes.axvspan(drift["start"], drift["stop"], color="black", alpha=0.15, lw=0)
        for drift in drifts if len(drifts) <= MOST_NAMED else ():
            kinds = "".join(kind[0].upper() for kind in drift["kinds"])
            contexts.text(drift["position"], 1.1, kinds, ha="center", va="bottom", fontsize=9)
        contexts.set_title("Drifts: V virtual concept, D domain, R real concept", loc="left", pad=20)
        return figure
