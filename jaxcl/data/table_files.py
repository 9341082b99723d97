"""Opens text tables, Parquet files and DataFrames as frames whose index is the row's number."""

from __future__ import annotations

import csv
import io
import itertools
import re
import statistics
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from jaxcl.data.rows import check_size
from jaxcl.errors import InputError, listed, unknown

if TYPE_CHECKING:
    from jaxcl.data.settings import Data

TEXT = pd.StringDtype("pyarrow")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100
_MOST_COLUMNS = 20_000
_MOST_TEXT_BYTES = 4 * 2**30


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    frame: pd.DataFrame
    separator: str | None = None


def key(name: str) -> str:
    """A column's name without the letter case and spacing that people vary."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def from_frame(frame: pd.DataFrame, data: Data, name: str = "the DataFrame", first_row: int = 0) -> Table:
    # An index is no feature, but it may be the time or the domain.
    roles = {key(role) for role in (data.label, data.task, data.domain, data.time) if role}
    roles -= {key(str(column)) for column in frame.columns}
    frame = frame.reset_index([level for level in frame.index.names if level and key(str(level)) in roles])
    _check_width(name, frame.shape[1])
    return Table(name, frame.set_axis(pd.RangeIndex(len(frame)) + first_row))


def from_parquet(path: Path, data: Data) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(str(path), 8 * file.metadata.num_rows * file.metadata.num_columns, "Use fewer rows.")
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated or not a Parquet file: {error}") from None
    return from_frame(frame, data, path.name, first_row=1)


def from_text(path: Path, data: Data) -> Table:
    """Every cell as trimmed text. Rows are numbered as a spreadsheet shows them."""
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise InputError(f"{path} is larger than {_MOST_TEXT_BYTES >> 30} GiB. Save it as Parquet or .npz.")
    try:
        with io.TextIOWrapper(pa.input_stream(path), data.encoding) as file:
            head = list(itertools.islice(file, _HEADER_WITHIN))
            body = file.read()
        separator, names, header_row = _find_header(path, head, data)
        text = ("".join(head[header_row:]) + body).encode() + b"\n"
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} cannot be read as {data.encoding.removesuffix('-sig')} ({error}). Save it as "
            'UTF-8, or set `encoding`, for example to "cp1252" or "utf-16".'
        ) from None
    except (csv.Error, OSError) as error:
        raise InputError(f"{path} cannot be read as a text table: {error}.") from None
    _check_width(path.name, len(names))
    frame = _cells(path, text, separator, len(names), header_row).set_axis(names, axis=1)
    return Table(path.name, frame, separator)


def _check_width(name: str, columns: int) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns, and the limit is {_MOST_COLUMNS:,}. Use arrays.")


def _find_header(path: Path, head: list[str], data: Data) -> tuple[str, list[str], int]:
    """The separator, the names and the last line of the first full row that names the label."""
    readings = []
    for separator in data.separator or _SEPARATORS:
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        try:
            rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
        except csv.Error:
            continue  # With the wrong separator, a wide row is one overlong cell.
        if widths := [width for row, _ in rows if (width := sum(map(bool, row))) > 1]:
            # A title is narrower than the rows; a header may leave its first cell empty.
            least = max(2, statistics.median_high(widths) // 2)
            readings.append([(separator, row, line) for row, line in rows if sum(map(bool, row)) >= least])
    if not readings:
        raise InputError(
            f"{path} has no row of several cells. It needs a header and rows whose cells are parted by "
            "commas, semicolons or tabs. For another character, set `separator`."
        )
    headers = [row for rows in readings for row in rows if _names_label(row[1], data.label)]
    if headers:
        widest = max(len(names) for _, names, _ in headers)
        return min((header for header in headers if len(header[1]) == widest), key=lambda header: header[2])
    names = max((rows[0][1] for rows in readings), key=len)
    if data.label is None:
        raise needs_label(path.name, names)
    mistake = unknown("label column", data.label, (name for name in names if name not in ("", data.label)))
    raise InputError(f"{mistake} {path.name} needs a header row that names it.")


def _names_label(row: list[str], label: str | None) -> bool:
    # In a file without a header, label = "0" would otherwise turn a row of data into one.
    if not label or (label.isdigit() and any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in row)):
        return False
    return key(label) in map(key, row)


def needs_label(name: str, columns: list[str]) -> InputError:
    return InputError(f"Set `label` to the column of {name} to predict. It has {listed(columns, 30)}.")


def _cells(path: Path, text: bytes, separator: str, width: int, header_row: int) -> pd.DataFrame:
    blank: list[int] = []
    ragged: list[pa.csv.InvalidRow] = []

    def on_other_width(row: pa.csv.InvalidRow) -> str:
        if row.text.strip().strip(separator + " "):
            ragged.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

    places = [str(place) for place in range(width)]
    try:
        cells = pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(column_names=places, use_threads=False, block_size=2**24),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise InputError(f"{path} cannot be read as a table. Is a quote left open? ({error})") from None
        row = ragged[0]
        raise InputError(
            f"Row {header_row + row.number} of {path.name} has {row.actual_columns} cell(s) where the "
            f"header has {width}: {row.text[:60]!r}. Complete or remove it, and quote any cell that holds "
            f"{separator!r}."
        ) from None
    numbers = np.delete(np.arange(len(cells) + len(blank)), blank) + header_row + 1
    # An open quote in the last column swallows the rest of the file, up to the newline added at its end.
    if len(cells) and cells.column(width - 1)[-1].as_py().endswith("\n"):
        raise InputError(f"Row {numbers[-1]} of {path.name} opens a quote that is never closed. Close it.")
    trimmed = pa.table([pc.utf8_trim_whitespace(column) for column in cells.columns], names=places)
    frame = trimmed.to_pandas(types_mapper=lambda _: TEXT).set_axis(numbers)
    return frame[(frame != "").any(axis=1)]
