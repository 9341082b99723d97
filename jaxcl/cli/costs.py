"""The tables of `jaxcl profile`."""

import math
from typing import Any

import pandas as pd

from jaxcl.cli.terminal import console, table
from jaxcl.text import printable

TIME = {
    "compile_seconds": ("compile", "s"),
    "step_seconds": ("step", "s"),
    "boundary_seconds": ("boundary", "s"),
    "test_seconds": ("test", "s"),
    "run_seconds": ("whole run", "s"),
}
WORK = {
    "flops": ("FLOPs", ""),
    "forward_examples": ("examples\nforward", ""),
    "backward_examples": ("examples\nbackward", ""),
}
MEMORY = {
    "state_bytes": ("state", "B"),
    "stored_bytes": ("stored\nexamples", "B"),
    "peak_bytes": ("peak", "B"),
}
PREFIXES = dict(zip(range(-3, 7), ["n", "µ", "m", "", "k", "M", "G", "T", "P", "E"], strict=True))


def print_profile(profile: pd.DataFrame) -> None:
    out, swept = console(), list(profile.columns[2 : profile.columns.get_loc("lanes")])
    for scenario, rows in profile.groupby("scenario", sort=False):
        out.print(f"{printable(scenario)}: the cost of one run, and × that of fine-tuning", style="bold")
        for measures in (TIME, WORK, MEMORY):
            grid = table("method", *(header for header, _ in measures.values()), numbers_from=1)
            for row in rows.to_dict("records"):
                name = " ".join(
                    [row["method"], *(f"{each}={row[each]}" for each in swept if pd.notna(row[each]))]
                )
                grid.add_row(
                    printable(name), *(_cell(row, name, unit) for name, (_, unit) in measures.items())
                )
            out.print(grid)


def _cell(row: dict[Any, Any], name: str, unit: str) -> str:
    if pd.isna(value := float(f"{row[name]:.3g}")):
        return ""
    power = min(max(math.floor(math.log10(value) / 3), min(PREFIXES)), max(PREFIXES)) if value else 0
    ratio = "" if pd.isna(row[f"{name}_ratio"]) else f" {row[f'{name}_ratio']:.2f}×"
    return f"{value / 1000**power:.3g} {PREFIXES[power]}{unit}".strip() + ratio
