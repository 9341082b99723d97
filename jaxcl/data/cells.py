"""Decides what a table's column holds: numbers, truth values, text or times."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxcl.data.table_files import TEXT
from jaxcl.errors import InputError, listed

_GROUP_MARKS = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_NUMBER = {
    mark: rf"[-+−]?((\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, groups in _GROUP_MARKS.items()
}
_LIKE_A_NUMBER = r"[^\pL\d]{0,3}\d[\d.,'’ \x{a0}\x{202f}]*([eE][-+]?\d+)?\D{0,5}|(?i:[-+]?inf(inity)?)"
_LIKE_A_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([T ].*)?"


@dataclass(frozen=True, eq=False)
class Cells:
    """One column. Its index is (the table's name, the row's number)."""

    name: str
    values: pd.Series

    def refuse(self, wrong: pd.Series | np.ndarray, problem: str) -> None:
        """Raises for the first cell that is `wrong`, if there is one."""
        if wrong.any():
            place = int(np.argmax(wrong))
            (table, row), value = self.values.index[place], self.values.iloc[place]
            shown = "no value" if pd.isna(value) is True else f"{str(value)!r:.40}"
            raise InputError(f"Row {row} of {table} has {shown} in the column {self.name!r}, {problem}")

    def floats(self, offset: float = 0) -> np.ndarray:
        numbers = self.values.to_numpy(np.float64, na_value=np.nan)
        self.refuse(np.abs(numbers) > np.finfo(np.float32).max, "which is infinite or too large for float32.")
        if self.values.dtype.kind in "iu" and abs(offset) > 2**53:
            # Even float64 blurs these, so they are subtracted as Python's integers.
            return (self.values.astype(object) - int(offset)).to_numpy(np.float64, na_value=np.nan)
        return numbers - offset

    def distinct(self) -> tuple[Any, ...]:
        """The sorted values as plain numbers or text."""
        return tuple(_plain(pd.factorize(self.values, sort=True)[1]))

    def places_in(self, categories: Sequence[Any]) -> np.ndarray:
        """Each row's place among them; any number where the value is missing."""
        codes, distinct = pd.factorize(self.values)
        known = {category: place for place, category in enumerate(categories)}
        places = np.array([known.get(value, -1) for value in _plain(distinct)] + [0])[codes]
        self.refuse(places < 0, f"which the training data never had. It had {listed(categories)}.")
        return places


def _plain(values: pd.Index) -> list[Any]:
    return (values if values.dtype.kind in "iufb" else values.astype(str)).tolist()


def is_text(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.StringDtype)


def tidied(name: str, values: pd.Series, missing: Iterable[str]) -> Cells:
    """The column as numbers, times or trimmed text, with every kind of missing value as NA."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    values = values.infer_objects()
    if values.dtype.kind in "iuf":
        marks = pd.to_numeric(pd.Series(list(missing)), errors="coerce").dropna()
        return Cells(name, values.mask(values.isin(marks)) if len(marks) else values)
    if values.dtype.kind in "Mmb":
        return Cells(name, values)
    if values.dtype == object:
        Cells(name, values).refuse(
            ~values.map(pd.api.types.is_scalar), "which is not a single value. Give vectors as arrays."
        )
    text = values.astype(TEXT).str.strip()
    return Cells(name, text.mask(text.str.lower().isin(["", *(mark.lower() for mark in missing)])))


def decimal_mark(columns: Iterable[Cells], semicolons: bool) -> str:
    """The numbers' decimal mark. 1,234 alone does not settle it, nor 1.234 among semicolons."""
    texts = [cells for cells in columns if is_text(cells.values)]
    if not semicolons and not any(cells.values.str.contains(",", regex=False).any() for cells in texts):
        return "."
    evidence = dict.fromkeys(_NUMBER, 0)
    doubtful = []
    for cells in texts:
        fits = {mark: _matches(cells.values, pattern) for mark, pattern in _NUMBER.items()}
        evidence["."] += (fits["."] & ~fits[","]).sum()
        evidence[","] += (fits[","] & ~fits["."]).sum()
        doubtful.append(fits["."] & fits[","] & _matches(cells.values, ".*[.,].*" if semicolons else ".*,.*"))
    if not any(evidence.values()):
        for cells, wrong in zip(texts, doubtful, strict=True):
            cells.refuse(
                wrong, 'where the mark may be for decimals or thousands. Set `decimal` to "." or ",".'
            )
    return "," if evidence[","] > evidence["."] else "."


def typed(cells: Cells, letter_case: str | None, decimal: str, *, categorical: bool) -> Cells:
    """Text as numbers or truth values where all of it is. A mixture must be declared `categorical`."""
    text = cells.values
    if not is_text(text):
        return cells
    numbers = _numbers(text, decimal)
    if numbers is not None:
        # As categories, 1.1 and 1.10 differ, and so do long ids that floats cannot tell apart.
        if not categorical or (numbers.nunique() == text.nunique() and not (numbers.abs() > 2**53).any()):
            return Cells(cells.name, numbers)
        return cells
    text = composed(text)
    lower = text.str.lower()
    if lower.dropna().isin(["true", "false"]).all():
        return Cells(cells.name, (lower == "true").astype("boolean"))
    if not categorical:
        counts = text.value_counts()
        numeric = _matches(counts.index.to_series(), _LIKE_A_NUMBER)
        if numeric.mean() >= 0.5 or counts[numeric].sum() >= counts.sum() / 2:
            cells.refuse(
                text.notna() & ~_matches(text, _NUMBER[decimal]),
                f"which is not a number with the decimal mark {decimal!r}, though the column looks numeric. "
                "Correct it, add it to `missing`, or list the column under `categorical`.",
            )
    if letter_case is None and lower.nunique() < text.nunique():
        cells.refuse(
            lower.duplicated() & ~text.duplicated(),
            'which an earlier row has in another letter case. Set letter_case = "lower" if they mean '
            'the same, or "keep" if not.',
        )
    return Cells(cells.name, lower if letter_case == "lower" else text)


def composed(text: pd.Series) -> pd.Series:
    """macOS stores an accent apart from its letter."""
    forms = {value: unicodedata.normalize("NFC", value) for value in text.dropna().unique()}
    return text.map(forms).astype(TEXT)


def times(cells: Cells, time_format: str | None, decimal: str) -> np.ndarray:
    """Numbers that sort as the column's times do."""
    values = cells.values
    if time_format is not None:
        if values.dtype.kind in "Mm":
            raise InputError(f"The column {cells.name!r} holds times already. Remove time_format.")
        values = _dates(values.astype(TEXT), time_format)
        cells.refuse(values.isna(), f"which does not fit time_format = {time_format!r}.")
    elif is_text(values):
        numbers = _numbers(values, decimal)
        values = _guess_dates(cells) if numbers is None else numbers
    return values.rank(method="dense").to_numpy(np.int64)


def _matches(text: pd.Series, pattern: str) -> np.ndarray:
    # Arrow's own matcher takes linear time on any cell, and knows Unicode classes.
    found = pc.match_substring_regex(pa.array(text, pa.large_string()), f"^({pattern})$")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def looks_like_dates(values: pd.Series) -> bool:
    written = is_text(values) and _matches(values.drop_duplicates().dropna(), _LIKE_A_DATE).all()
    return bool(written) or values.dtype.kind in "Mm"


def _numbers(text: pd.Series, decimal: str) -> pd.Series | None:
    """The column as exact integers or else floats, or None if any cell is no number."""
    if decimal == "." and (plain := _cast(text)) is not None:
        return plain
    if not (_matches(text, _NUMBER[decimal]) | text.isna()).all():
        return None
    digits = text.str.replace(f"[{_GROUP_MARKS[decimal]}]", "", regex=True)
    return _cast(digits.str.replace(",", ".").str.replace("−", "-"))


def _cast(text: pd.Series) -> pd.Series | None:
    for dtype in ("Int64", "Float64"):
        try:
            # A failed cast reads the whole column, so the first cells go ahead.
            for cells in (text.iloc[:100], text):
                numbers = pa.array(cells).cast(dtype.lower())
            return pd.Series(
                numbers.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).array, text.index
            )
        except pa.ArrowInvalid:
            continue
    return None


def _dates(text: pd.Series, time_format: str) -> pd.Series:
    try:
        return pd.to_datetime(text, format=time_format, errors="coerce", utc=True)
    except ValueError as error:
        raise InputError(f"time_format cannot be {time_format!r}: {error}") from None


def _guess_dates(cells: Cells) -> pd.Series:
    """The one reading that fits every cell."""
    text = cells.values
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        guesses = [
            pd.tseries.api.guess_datetime_format(text.iloc[0], dayfirst=first) for first in (False, True)
        ]
    # Nobody writes the year, then the day, then the month.
    formats = [
        guess for guess in dict.fromkeys(guesses) if guess and not guess.startswith("%Y" + guess[2] + "%d")
    ]
    readings = [_dates(text, "ISO8601")]
    if readings[0].isna().any():
        readings += [_dates(text, guess) for guess in formats]
    complete = [reading for reading in readings if reading.notna().all()]
    fix = 'Set `time_format`, such as "%d/%m/%Y" or "%m/%d/%Y %H:%M".'
    if not complete:
        best = min(readings, key=lambda reading: reading.isna().sum())
        cells.refuse(best.isna(), f"which is not a time in a form that fits the whole column. {fix}")
    cells.refuse(
        complete[0] != complete[-1], f"which is ambiguous: the day or the month may come first. {fix}"
    )
    return complete[0]
