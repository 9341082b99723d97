"""Writes the report as one HTML file that needs nothing else, and its parts as files for a paper."""

import base64
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from jaxcl import files
from jaxcl.errors import InputError
from jaxcl.plot import style
from jaxcl.reporting.sections import MOST_WITH_FIGURES, Section, sections_of
from jaxcl.results import store
from jaxcl.results.results import Results
from jaxcl.text import in_file_name, printable

PAGE, EXPORTS = "report.html", "report"
MOST_SECTIONS = 100


def report(
    results: Results | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    metric: str | None = None,
    export: bool = False,
) -> Path:
    """Writes report.html into `out`, by default the folder of the results, and gives its path.

    `metric` ranks the methods. With `export`, each table is also saved in report/ as CSV, Markdown and
    LaTeX, and each figure as PDF and PNG.
    """
    if not isinstance(results, Results):
        out, results = results if out is None else out, store.load(results)
    if out is None:
        raise InputError("Say where the report goes, as in jaxcl.report(results, 'folder').")
    folder, sections = Path(out).expanduser(), sections_of(results, metric)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["printable"] = printable
    with files.writing(folder), mpl.rc_context({"text.usetex": False}):
        (folder / EXPORTS if export else folder).mkdir(parents=True, exist_ok=True)
        page = templates.get_template("page.html").render(
            name=folder.absolute().name,
            sections=sections[:MOST_SECTIONS],
            blocks=lambda section: _blocks(section, folder / EXPORTS if export else None),
            limits=(len(sections), MOST_WITH_FIGURES, MOST_SECTIONS),
            runs=results.runs,
            info=results.info,
            config=json.dumps(results.info["config"], indent=1, ensure_ascii=False),
        )
        files.write_whole(folder / PAGE, page.encode())
    return folder / PAGE


def _blocks(section: Section, exports: Path | None) -> Iterator[dict[str, Any]]:
    """One at a time, so that few figures are held at once."""
    for block in section.blocks():
        pictures = [
            (name, figure.get_figwidth() * 96, base64.b64encode(_svg(figure)).decode())
            for name, figure in block.figures.items()
        ]
        if exports:
            stem = f"{section.number}-{in_file_name(section.title)[:60]}"
            for name, table in block.tables.items():
                for form in ("csv", "md", "tex"):
                    table.save(exports / f"{stem}-{name}.{form}")
            for name, figure in block.figures.items():
                for form in ("pdf", "png"):
                    style.save(figure, exports / f"{stem}-{in_file_name(name)}.{form}")
        yield {
            "title": block.title,
            "notes": block.notes,
            "tables": block.tables.values(),
            "pictures": pictures,
        }


def _svg(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        # The browser brings its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        content = style.image(figure, "svg")
    # The layout is settled by now.
    figure.set_layout_engine("none")
    return content
