"""The cells of an experiment's grid, and the columns that tell them apart."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxcl.engine.setups import Setup
from jaxcl.learners.method import Method
from jaxcl.options import Tune
from jaxcl.results.assemble import STANDARD_COLUMNS
from jaxcl.streams.planner import Planner

Chosen = dict[tuple[str, ...], Any]


@dataclass(frozen=True, eq=False)
class Cell:
    """One scenario, one method and one choice of the swept values, under every seed."""

    scenario: str
    method: str
    chosen: Chosen
    setup: Setup
    parts: Method
    planner: Planner
    tuned: dict[tuple[str, ...], Tune]
    """Those of the chosen values that are candidates, each with all that it competes with."""

    @property
    def contest(self) -> str:
        """The same for all the candidates of which one wins."""
        swept = {path: value for path, value in self.chosen.items() if path not in self.tuned}
        return repr((self.scenario, self.method, swept))


def swept_columns(cells: Sequence[Cell]) -> dict[tuple[str, ...], str]:
    """A column for each swept option: its own name, or its whole path where that name is taken."""
    short = {path: short_name(path) for cell in cells for path in cell.chosen}
    taken = {"scenario", "method", "seed", *STANDARD_COLUMNS}
    for cell in cells:
        counts = collections.Counter(short[path] for path in cell.chosen)
        taken |= {name for name, count in counts.items() if count > 1}
    return {path: ".".join(path) if name in taken else name for path, name in short.items()}


def short_name(path: tuple[str, ...]) -> str:
    name = next(part for part in reversed(path) if not part.isdigit())
    is_kind = name in ("parts", "drifts", "model")
    if in_support(path):
        return f"support_{'kind' if is_kind else name}"
    return f"{path[0]}_kind" if is_kind else name


def in_support(path: tuple[str, ...]) -> bool:
    return path[:2] == ("scenario", "support") and len(path) > 2
