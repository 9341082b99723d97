"""A scenario's card as `jaxcl describe` prints it."""

from jaxcl.cli.terminal import console, table
from jaxcl.streams.card_text import TYPES, Card, context_rows, drift_rows, facts_of, title_of
from jaxcl.text import printable

MOST_ROWS = 12


def print_card(card: Card) -> None:
    out = console()
    out.print(f"{printable(title_of(card))}: {TYPES[card['type']]}", style="bold")
    out.print("\n".join(facts_of(card)))
    for header, *rows in (context_rows(card, MOST_ROWS), drift_rows(card, MOST_ROWS)):
        grid = table(*header)
        for row in rows:
            grid.add_row(*map(printable, row))
        if rows:
            out.print(grid)
