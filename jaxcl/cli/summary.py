"""The tables that end a run."""

import textwrap

from jaxcl.cli.terminal import console, table
from jaxcl.results.entries import PROBLEM
from jaxcl.results.measures import has
from jaxcl.results.results import Results
from jaxcl.results.tables import means_table
from jaxcl.text import printable

HEADER_WIDTH = 12
BASELINES = {
    "last_label_accuracy": "repeating the last label {:.2%}",
    "majority_accuracy": "the majority class {:.2%}",
    "last_value_rmse": "repeating the last value has RMSE {:.4g}",
    "mean_value_rmse": "the mean {:.4g}",
}


def print_summary(results: Results) -> None:
    out = console()
    for _, runs in results.labelled().groupby(PROBLEM, sort=False):
        means = means_table(runs, (), "ci95")
        grid = table(*(textwrap.fill(name, HEADER_WIDTH) for name in means.header), numbers_from=1)
        for name, *cells in means.rows:
            grid.add_row(printable(name), *(cell.replace(" ± ", "±") for cell in cells))
        out.print(printable(means.caption), style="bold")
        out.print(grid)
        # Where labels are mapped by the seed, no one figure holds for all.
        known = [name for name in BASELINES if has(runs, name) and runs[name].nunique() == 1]
        if baselines := ", ".join(BASELINES[name].format(runs[name].mean()) for name in known):
            out.print(f"Online baselines: {baselines}.\n")
    if diverged := (results.runs["status"] == "diverged").sum():
        out.print(f"{diverged} runs diverged. Try a lower learning rate.")
