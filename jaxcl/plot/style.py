"""What all figures share: colours, axes, legends, and names that stay text."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes

from jaxcl.text import in_latex, one_line

# Paul Tol's muted colours, which colour-blind readers can tell apart.
COLOURS = (
    "#332288",
    "#CC6677",
    "#117733",
    "#88CCEE",
    "#882255",
    "#44AA99",
    "#999933",
    "#AA4499",
    "#DDCC77",
    "#888888",
)
DASHES, MARKERS = ("-", "--", ":", "-."), "os^Dv"
LONGEST_NAME = 48


def plain(value: object, longest: int = LONGEST_NAME) -> str:
    """Never mathematics or LaTeX. A long name keeps its end, where the swept values are."""
    text = one_line(value)
    text = text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 + 1 :]}"
    return in_latex(text) if mpl.rcParams["text.usetex"] else text.replace("$", r"\$")


def axes_for(ax: Axes | None, height: float = 3.8) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(7.5, height), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line_style(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "linestyle": DASHES[number // len(COLOURS) % len(DASHES)],
    }


def point_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % 11 % len(MARKERS)]}


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[object], title: str | None = None) -> None:
    """Beside the axes, where it hides nothing."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
    ax.legend(
        handles, list(map(plain, names)), title=title, frameon=False, fontsize=8, title_fontsize=8, **place
    )


def titled(ax: Axes, name: str, note: str = "") -> Axes:
    ax.set_title(plain(name, 80), loc="left", fontsize=10)
    if note:
        ax.set_xlabel(f"{ax.get_xlabel()}\n{plain(note, 200)}")
    return ax


def over_seeds(seeds: int) -> str:
    return "one seed" if seeds == 1 else f"mean and 95% interval over {seeds:,} seeds"


def with_losses(name: str, diverged: int, runs: int) -> str:
    return f"{name} ({diverged} of {runs} diverged)" if diverged else name
