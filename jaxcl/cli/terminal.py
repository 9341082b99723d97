"""Printing in which a user's names stay text."""

from rich import box
from rich.console import Console
from rich.table import Table

from jaxcl.text import printable

# Wide enough that nothing is wrapped or cut when the output goes to a file.
FILE_WIDTH = 240


def console() -> Console:
    width = None if Console().is_terminal else FILE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(*headers: str, numbers_from: int | None = None) -> Table:
    """Cells that do not fit are wrapped, never cut."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, header in enumerate(headers):
        right = numbers_from is not None and place >= numbers_from
        made.add_column(printable(header), justify="right" if right else "left", overflow="fold")
    return made
