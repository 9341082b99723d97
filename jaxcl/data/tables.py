"""Turns the columns of a table into labels, annotations and features."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcl.data.cells import Cells, composed, decimal_mark, is_text, looks_like_dates, tidied, times, typed
from jaxcl.data.encoding import Encoding, Feature
from jaxcl.data.rows import Rows, check_size
from jaxcl.data.table_files import TEXT, Table, key, needs_label
from jaxcl.errors import InputError, listed, unknown

if TYPE_CHECKING:
    from jaxcl.data.settings import Data

MOST_CATEGORIES = 1000
_ROLES = ("label", "task", "domain", "time")


def read_tables(tables: list[Table], data: Data) -> list[Rows]:
    """The rows of one table, or of a training and a test table, which are encoded as one."""
    columns = _stacked(tables, data)
    roles = {role: _find(role, name, columns) for role in _ROLES if (name := getattr(data, role)) is not None}
    categorical = {_find("categorical", name, columns) for name in data.categorical}
    categorical |= {name for name in columns if isinstance(columns[name].dtype, pd.CategoricalDtype)}

    cells = {name: tidied(name, values, data.missing) for name, values in columns.items()}
    for role, name in roles.items():
        Cells(name, columns[name].replace("", None)).refuse(
            cells[name].values.isna(),
            f"so its {role} is missing. Complete or remove the row; if that is a real value, set `missing`.",
        )
    dated = {roles["time"]} if data.time_format else set()
    decimal = data.decimal or decimal_mark(
        (cells[name] for name in cells if name not in categorical | dated),
        semicolons=any(table.separator == ";" for table in tables),
    )

    def read(name: str) -> Cells:
        return typed(cells[name], data.letter_case, decimal, categorical=name in categorical)

    arrays = {"y": _targets(read(roles["label"]), data.regression, roles["label"] in categorical)}
    arrays |= {role: _names(read(roles[role])) for role in ("task", "domain") if role in roles}
    if "time" in roles:
        arrays["time"] = times(cells[roles["time"]], data.time_format, decimal)
    features = {name: read(name) for name in cells if name not in roles.values()}
    edge = len(tables[0].frame)
    order = np.argsort(arrays["time"][:edge], kind="stable") if "time" in roles else np.arange(edge)
    standardized = data.standardize is not False
    described = _features(features, categorical, order if standardized else order[:0])
    encoding = Encoding(described, standardized, data.missing, decimal, data.letter_case == "lower")
    arrays["x"] = encoding.matrix(features)
    return [
        Rows(
            **{name: array[rows] for name, array in arrays.items()},
            standardize=encoding.numeric(),
            encoding=encoding,
        )
        for rows in (slice(edge), slice(edge, None))[: len(tables)]
    ]


def _find(role: str, name: str, columns: dict[str, pd.Series]) -> str:
    found = [name] if name in columns else [column for column in columns if key(column) == key(name)]
    if len(found) > 1:
        raise InputError(f"The {role} column {name!r} may be any of {listed(found)}. Spell it exactly.")
    if not found:
        raise unknown(f"{role} column", name, columns)
    return found[0]


def _stacked(tables: list[Table], data: Data) -> dict[str, pd.Series]:
    """The columns in use, with the test table's rows below the training table's."""
    named = [_named_columns(table) for table in tables]
    if data.label is None:
        raise needs_label(tables[0].name, list(named[0]))
    for name in dict.fromkeys(data.ignore):
        if any(
            key(name) == key(used or "")
            for used in (*(getattr(data, role) for role in _ROLES), *data.categorical)
        ):
            raise InputError(f"The column {name!r} is both used and listed under `ignore`. Choose one.")
        holders = [columns for columns in named if key(name) in map(key, columns)]
        for columns in holders or named:
            del columns[_find("ignored", name, columns)]
    if len(tables) == 2:
        keys = [{key(name) for name in columns} for columns in named]
        if odd := sorted(keys[0] ^ keys[1]):
            raise InputError(
                f"Only one of the two tables has {listed(odd)}. Add it to the other or to `ignore`."
            )
    for columns in named:
        for name in columns:
            if re.fullmatch(r"column \d+ \(no name\)", name):
                raise InputError(
                    f"The header has {name}, which holds values. Name it, or set ignore = [{name!r}]."
                )
    index = pd.concat(
        [pd.Series(0, table.frame.index) for table in tables], keys=[t.name for t in tables]
    ).index
    return {
        name: pd.concat(
            [columns[_find("test", name, columns)] for columns in named], ignore_index=True
        ).set_axis(index)
        for name in named[0]
    }


def _named_columns(table: Table) -> dict[str, pd.Series]:
    """Leaves out the nameless columns that spreadsheets and pandas add: empty ones and row numbers."""
    if table.frame.empty:
        raise InputError(f"There are no rows in {table.name}.")
    columns = {}
    for place, (title, values) in enumerate(table.frame.items()):
        name = str(title).strip()
        if re.fullmatch(r"(Unnamed: \d+)?", name):
            filled = values.replace("", None).dropna()
            if filled.empty or (place == 0 and filled.is_unique and filled.astype(str).str.isdigit().all()):
                continue
            name = f"column {place + 1} (no name)"
        if name in columns:
            raise InputError(f"The column {name!r} appears twice in {table.name}. Rename or remove one.")
        columns[name] = values
    return columns


def _targets(cells: Cells, regression: bool, categorical: bool) -> np.ndarray:
    values = cells.values
    if regression:
        cells.refuse(np.full(len(values), values.dtype.kind not in "iufb"), "but regression needs numbers.")
        return cells.floats()
    if values.dtype.kind == "f" and not categorical:
        cells.refuse(
            values != values.round(),
            "which is not a whole number. Set regression = true to predict numbers, or list the column under "
            "`categorical`.",
        )
    return _names(cells)


def _names(cells: Cells) -> np.ndarray:
    """Classes, tasks or domains as integers, truth values or text."""
    values = cells.values
    if values.dtype.kind == "f":
        cells.refuse(values.abs() > 2**53, "which is too large to be exact. Give it as `categorical` text.")
        if (values == values.round()).all():
            return values.to_numpy(np.int64)
    if values.dtype.kind in "iub":
        return values.to_numpy(getattr(values.dtype, "numpy_dtype", values.dtype))
    text = values.astype(str)
    cells.refuse(text.str.len() > 200, "which is too long for a name: the limit is 200 characters.")
    return text.to_numpy(str)


def encoded(frame: pd.DataFrame, encoding: Encoding) -> np.ndarray:
    """New rows as the features that the training table's became. Other columns are passed over."""
    index = pd.MultiIndex.from_product([["the DataFrame"], range(len(frame))])
    columns = {str(name).strip(): values.set_axis(index) for name, values in frame.items()}

    def read(feature: Feature) -> Cells:
        cells = tidied(feature.name, columns[_find("feature", feature.name, columns)], encoding.missing)
        if feature.categories and isinstance(feature.categories[0], str):
            text = composed(cells.values.astype(TEXT))
            return Cells(cells.name, text.str.lower() if encoding.lower_case else text)
        cells = typed(cells, "keep", encoding.decimal, categorical=False)
        cells.refuse(
            cells.values.notna() & (cells.values.dtype.kind not in "iufb"), "but training had numbers there."
        )
        return cells

    return encoding.matrix({feature.name: read(feature) for feature in encoding.features})


def _features(columns: dict[str, Cells], categorical: set[str], order: np.ndarray) -> tuple[Feature, ...]:
    """`order` is that of the stream's rows, if the numbers are to be standardised."""
    if not columns:
        raise InputError("The table has no column left for features. Remove some from `ignore`, or add some.")
    features = tuple(
        Feature(name, _categories(cells, declared=name in categorical))
        if name in categorical or cells.values.dtype.kind not in "iufb"
        else Feature(name, None, _offset(cells, order), bool(cells.values.isna().any()))
        for name, cells in columns.items()
    )
    width, rows = sum(feature.width for feature in features), len(columns[features[0].name].values)
    check_size(f"{width:,} features", 4 * rows * width, "List some columns under `ignore`.")
    return features


def _categories(cells: Cells, *, declared: bool) -> tuple[Any, ...]:
    values, distinct = cells.values, cells.distinct()
    if not declared and looks_like_dates(values):
        problem = "holds dates. Set it as `time`, or list it under `ignore` or `categorical`"
    elif len(distinct) > MOST_CATEGORIES:
        problem = (
            f"has {len(distinct):,} categories, and the limit is {MOST_CATEGORIES:,}. List it under `ignore`"
        )
    elif not declared and is_text(values) and len(distinct) > max(20, values.count() / 2):
        problem = "looks like ids or free text. List it under `ignore` or `categorical`"
    else:
        return distinct
    raise InputError(f"The column {cells.name!r} {problem}.")


def _offset(cells: Cells, order: np.ndarray) -> float:
    """The stream's first value where float32 would blur the steps, as with timestamps, and else 0.

    Standardising removes any offset, so nothing about later rows reaches the learner.
    """
    numbers = cells.floats()
    rows = order[~np.isnan(numbers[order])]
    if len(rows) and cells.values.dtype.kind in "iu" and abs(numbers[rows[0]]) > 2**53:
        return int(cells.values.iloc[rows[0]])
    known = numbers[rows]
    steps = np.abs(np.diff(known))
    return (
        float(known[0]) if steps.any() and np.median(np.abs(known)) > 1e4 * np.median(steps[steps > 0]) else 0
    )
