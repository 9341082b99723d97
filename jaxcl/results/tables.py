"""Tables for a paper, a notebook or the terminal."""

import html
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxcl import files
from jaxcl.errors import InputError, listed, unknown
from jaxcl.results import statistics
from jaxcl.results.entries import ENTRY, PROBLEM, estimates
from jaxcl.results.measures import Measure, measure_of, measured, usual_metrics
from jaxcl.text import as_csv, in_latex, in_markdown, one_line

NOTEBOOK_ROWS, HEADING_WIDTH = 60, 13


@dataclass(frozen=True, eq=False)
class Table:
    frame: pd.DataFrame
    """The numbers, unrounded and with accuracies as fractions. This is what the CSV holds."""
    header: list[str]
    rows: list[list[str]]
    names: int
    """How many columns at the left hold names."""
    caption: str
    """States the seeds and the kind of error bar."""
    label: str | None = None

    def csv(self) -> str:
        return as_csv(self.frame)

    def markdown(self) -> str:
        lines = [" | ".join(map(in_markdown, row)) for row in (self.header, *self.rows)]
        lines.insert(1, " | ".join(self._by_column("---", "--:")))
        return "".join(f"| {line} |\n" for line in lines) + f"\n{in_markdown(self.caption)}\n"

    def latex(self) -> str:
        """A float that needs the packages booktabs and graphicx. It shrinks if it is wider than the text."""
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{in_latex(self.caption)}}}"]
        lines += [rf"\label{{{self.label}}}"] * bool(self.label)
        lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        return "\n".join([*lines, self.tabular().rstrip() + "}", r"\end{table}", ""])

    def tabular(self) -> str:
        """The LaTeX for a float of your own."""
        sides = self._by_column("l", "r")
        signed = (
            [*row[: self.names], *(cell.replace("-", "−") for cell in row[self.names :])] for row in self.rows
        )
        rows = [map(_latex_heading, self.header, sides), *(map(in_latex, row) for row in signed)]
        head, *body = (" & ".join(row) + r" \\" for row in rows)
        rules = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{''.join(sides)}}}", *rules, r"\end{tabular}", ""])

    def titled(self, title: str, label: str | None = None) -> "Table":
        """With `title` at the start of its caption, and a label for LaTeX's \\ref."""
        if label and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
            raise InputError(f"A label is made of letters, digits and _ : . -; got {label!r:.80}.")
        return replace(self, caption=f"{title} {self.caption}".strip(), label=label)

    def html(self) -> str:
        def line(row: list[str], tag: str) -> str:
            cells = zip(self._by_column("left", "right"), row, strict=True)
            parts = (f'<{tag} style="text-align:{side}">{_in_html(cell)}</{tag}>' for side, cell in cells)
            return f"<tr>{''.join(parts)}</tr>"

        body = "\n".join(line(row, "td") for row in self.rows)
        caption = f'<caption style="caption-side:bottom;text-align:left">{_in_html(self.caption)}</caption>'
        return f"<table>{caption}<thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .csv, .md or .tex."""
        path, forms = Path(path).expanduser(), {".csv": self.csv, ".md": self.markdown, ".tex": self.latex}
        if path.suffix.lower() not in forms:
            raise InputError(
                f"Cannot tell the format of {path.name}. End its name in one of {listed(forms)}."
            )
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(path, forms[path.suffix.lower()]().encode())

    def head(self, rows: int) -> "Table":
        if len(self.rows) <= rows:
            return self
        return replace(
            self,
            rows=self.rows[:rows],
            caption=f"{self.caption} The first {rows} of {len(self.rows):,} rows.",
        )

    def __repr__(self) -> str:
        lines = [list(map(one_line, row)) for row in (self.header, *self.rows)]
        forms = list(
            zip(
                self._by_column("<", ">"),
                (max(map(len, each)) for each in zip(*lines, strict=True)),
                strict=True,
            )
        )
        padded = (
            "  ".join(f"{cell:{side}{width}}" for cell, (side, width) in zip(line, forms, strict=True))
            for line in lines
        )
        return "\n".join([*padded, one_line(self.caption)])

    def _repr_html_(self) -> str:
        return self.head(NOTEBOOK_ROWS).html()

    def _by_column(self, for_names: str, for_numbers: str) -> list[str]:
        return [for_names] * self.names + [for_numbers] * (len(self.header) - self.names)


def means_table(runs: pd.DataFrame, metrics: Sequence[str], error: str) -> Table:
    """Of labelled runs. A single metric gets a column for each scenario."""
    if error not in statistics.ERROR_BARS:
        raise unknown("error", error, statistics.ERROR_BARS)
    parts, metrics = [], list(dict.fromkeys(metrics)) or usual_metrics(runs)
    for problem, own in runs.groupby(PROBLEM, sort=False):
        for measure in (measure_of(own, metric) for metric in metrics):
            found = estimates(own, measure.name, [ENTRY], error).rename_axis("method").reset_index()
            cells = [estimate_in_words(measure, row, error) for row in found.to_dict("records")]
            parts.append(found.assign(scenario=problem, metric=measure.name, title=measure.title, cell=cells))
    long = pd.concat(parts, ignore_index=True)
    frame = long[["scenario", "method", "metric", "mean", error, "seeds", "diverged"]]
    caption, titles = caption_for(long, error), long.loc[long["seeds"] > 0, "title"].unique()
    if long["scenario"].nunique() == 1:
        names, across, caption = ["method"], "title", f"{long['scenario'].iloc[0]}. {caption}"
    elif len(metrics) == len(titles) == 1:
        names, across, caption = ["method"], "scenario", f"{titles[0][0].upper()}{titles[0][1:]}. {caption}"
    else:
        names, across = ["scenario", "method"], "title"
    rows, columns = long[names].drop_duplicates(), long.loc[long["cell"] != "", across].unique()
    cells = long.pivot(index=names, columns=across, values="cell").reindex(columns=columns).fillna("")
    body = cells.reindex(rows.set_index(names).index).to_numpy().tolist()
    shown = [[*own, *each] for own, each in zip(rows.to_numpy().tolist(), body, strict=True)]
    return Table(frame, [*names, *columns], shown, len(names), caption)


def estimate_in_words(measure: Measure, row: dict[Any, Any], error: str = "ci95") -> str:
    if row["diverged"] == row["runs"]:
        return "diverged"
    text = measure.shown(row["mean"], row[error])
    return f"{text} ({row['seeds']} of {row['runs']} seeds)" if 0 < row["seeds"] < row["runs"] else text


def caption_for(found: pd.DataFrame, error: str = "ci95") -> str:
    """For some `estimates`."""
    fewest, most = found["runs"].min(), found["runs"].max()
    seeds = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    caption = "One seed." if most == 1 else f"The mean over {seeds} seeds ± {statistics.ERROR_BARS[error]}."
    return caption + " Diverged runs are left out." * bool(found["diverged"].any())


def comparison_table(runs: pd.DataFrame, metric: str | None, baseline: str | None) -> Table:
    """Of labelled runs."""
    parts, measures = [], {}
    for problem, own in runs.groupby(PROBLEM, sort=False):
        measures[problem] = measure = measured(own, metric)
        if len(entries := own[ENTRY].unique()) < 2:
            raise InputError(f"{problem} has only {entries[0]}, so there is nothing to compare.")
        if baseline is not None and baseline not in entries:
            raise unknown("baseline", baseline, entries)
        values = own[measure.name].astype(float).where(own["status"] == "ok")
        scores = own.assign(value=values).pivot(index="seed", columns=ENTRY, values="value")[entries]
        parts.append(
            statistics.paired(scores, baseline, measure.sign).assign(scenario=problem, metric=measure.name)
        )
    frame = statistics.tested(pd.concat(parts, ignore_index=True))
    first = ["scenario", "method", "baseline", "metric", "difference", "ci95", "ci95_family", "p", "p_holm"]
    frame = frame[[*first, *frame.columns.drop(first)]]

    def shown(row: Any) -> list[str]:
        measure, p = measures[row.scenario], row.p_holm
        return [
            *(getattr(row, name) for name in names),
            measure.shown(row.difference, row.ci95),
            "" if pd.isna(p) else "<0.001" if p < 0.001 else f"{p:.3f}",
            f"{row.wins} of {row.seeds}" + f" ({row.left_out} left out)" * bool(row.left_out),
            f"{measure.shown(row.worst_difference)} (seed {row.worst_seed})" if row.seeds else "",
        ]

    names = ["scenario", "method", "baseline"][len(measures) == 1 :]
    titles = " or ".join(dict.fromkeys(each.title for each in measures.values()))
    caption = (
        f"Differences in {titles}, paired by seed: their mean over {frame['seeds'].max():,} seeds ± "
        f"{statistics.ERROR_BARS['ci95']}. p is from paired t-tests, with Holm's correction for "
        f"{frame['p'].count():,} comparisons."
    )
    header = [*names, "difference", "p", "better on", "worst seed"]
    return Table(frame, header, list(map(shown, frame.itertuples())), len(names), caption)


def _in_html(value: str) -> str:
    """Notebooks would typeset what stands between two dollar signs of one element."""
    return html.escape(one_line(value)).replace("$", "<span>$</span>")


def _latex_heading(name: str, side: str) -> str:
    lines = textwrap.wrap(one_line(name), HEADING_WIDTH, break_long_words=False, break_on_hyphens=False)
    text = r"\\".join(map(in_latex, lines))
    return text if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
