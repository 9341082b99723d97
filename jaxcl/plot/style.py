"""What all figures share: colours, axes, legends, files, and names that stay text."""

import io
import os
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcl import files
from jaxcl.errors import InputError
from jaxcl.results.entries import one_problem
from jaxcl.results.measures import Measure
from jaxcl.results.results import Results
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
NAME_WIDTH, NAME_LINES = 36, 8
# Text stays text, which the browser sets in any script and journals accept.
FONTS: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxcl", "pdf.fonttype": 42}


def plain(value: object, longest: int = 80) -> str:
    """Never mathematics or LaTeX. A long text keeps both its ends."""
    text = one_line(value)
    text = text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 + 1 :]}"
    return in_latex(text) if mpl.rcParams["text.usetex"] else text.replace("$", r"\$")


def wrapped(name: object) -> str:
    """The same in several lines, for names that may differ in any one of their swept values."""
    return "\n".join(map(plain, textwrap.wrap(one_line(name), NAME_WIDTH, max_lines=NAME_LINES)))


def save(figure: Axes | Figure, path: str | os.PathLike[str]) -> None:
    """In the format of its suffix, with the TrueType fonts that publishers ask for."""
    path, figure = Path(path).expanduser(), figure.get_figure(root=True)  # type: ignore[assignment]
    assert isinstance(figure, Figure)
    if (form := path.suffix.lower()[1:]) not in ("pdf", "png", "svg"):
        raise InputError(f"Cannot tell the format of {path.name}. End its name in .pdf, .png or .svg.")
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(path, image(figure, form))


def image(figure: Figure, form: str) -> bytes:
    with mpl.rc_context(FONTS):
        figure.savefig(content := io.BytesIO(), format=form, dpi=200 if form == "png" else 130)
    return content.getvalue()


def axes_for(ax: Axes | None, height: float = 3.8) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(7.5, height), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line_style(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "linestyle": DASHES[number // 5 % len(DASHES)],
    }


def point_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % 11 % len(MARKERS)]}


def numbers(results: Results, methods: Iterable[str]) -> list[int]:
    """For lines of these methods. A method with a single line looks the same in every figure."""
    # Users may rename methods in the table.
    known = list(dict.fromkeys([*results.info["config"]["methods"], *results.runs["method"].unique()]))
    methods = list(methods)
    return list(map(known.index, methods) if len(set(methods)) == len(methods) else range(len(methods)))


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[object], title: str | None = None) -> None:
    """Beside the axes, where it hides nothing."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
    ax.legend(
        handles, list(map(wrapped, names)), title=title, frameon=False, fontsize=8, title_fontsize=8, **place
    )


def titled(ax: Axes, name: str, note: str = "") -> Axes:
    ax.set_title(plain(name), loc="left", fontsize=10)
    if note:
        place: dict[str, Any] = {"xycoords": ax.xaxis.label, "textcoords": "offset points", "va": "top"}
        ax.annotate(plain(note, 200), (0.5, 0), (0, -3), ha="center", fontsize=8, color="0.35", **place)
    return ax


def over_seeds(results: Results, seeds: int) -> str:
    note = "one seed" if seeds == 1 else f"mean and 95% interval over {seeds:,} seeds"
    return note + ", on validation data" * (results.info.get("scored_on") == "validation")


def within_percent(ax: Axes, measure: Measure, axis: str = "y") -> None:
    """Wide intervals must not stretch the axis of an accuracy past what one can be."""
    if measure.name.endswith("accuracy"):
        ax.set(**{f"{axis}lim": np.clip(getattr(ax, f"get_{axis}lim")(), -2, 102)})


def checked(results: Results) -> Results:
    if not isinstance(results, Results):
        raise InputError(f"A figure takes results, as from jaxcl.load(folder); got {results!r:.80}.")
    return results


def runs_of(results: Results, where: dict[str, Any]) -> pd.DataFrame:
    """Labelled, and of the one problem that a figure shows."""
    return one_problem(checked(results).labelled(**where))


def with_losses(name: str, diverged: int, runs: int) -> str:
    return f"{name} ({diverged} of {runs} diverged)" if diverged else name
