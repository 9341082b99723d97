"""Users' names and labels as plain text, wherever they are shown."""

import re
import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_LATEX = str.maketrans(
    {each: f"\\{each}" for each in "&%$#_{}"}
    # After the end of a row, [ and * would be read as its options.
    | {each: f"{{{each}}}" for each in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "≤": r"$\le$", "≥": r"$\ge$"}
    # pdfLaTeX has no Greek letters outside mathematics.
    | {each: f"$\\{unicodedata.name(each).split()[-1].lower()}$" for each in "αβγδεζηθκμνξπρστφχψω"}
    | {"λ": r"$\lambda$", "→": r"$\to$"}
)


def printable(value: object) -> str:
    """With its control characters spelt out, so that none can command a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(value))


def one_line(value: object) -> str:
    return printable(value).replace("\n", " ")


def in_latex(value: object) -> str:
    return re.sub(r"-(?=-)", "-{}", one_line(value).translate(_LATEX))


def in_markdown(value: object) -> str:
    """An underscore within a word means nothing to Markdown, and stays as it is."""
    return re.sub(r"[\\`*\[\]<>|~$&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(value))


def in_file_name(value: object) -> str:
    return re.sub(r"[^\w=,.+-]+", "_", str(value), flags=re.ASCII)[:120]


def as_csv(table: "pd.DataFrame") -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks text."""
    formula = r"^(\s*[=+\-@])"
    text = table.columns.difference(table.select_dtypes(["number", "bool"]).columns)
    table = table.assign(**{name: table[name].replace(formula, r"'\1", regex=True) for name in text})
    return table.rename(columns=lambda name: re.sub(formula, r"'\1", name)).to_csv(
        index=False, lineterminator="\n"
    )
