"""Results on disk. A folder holds one experiment, and is never written over."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow

from jaxcl.errors import InputError
from jaxcl.results.results import Results

FORMAT_VERSION = 1
MANIFEST = "experiment.json"
TABLES = ("runs", "tests", "curves", "contexts")
# The manifest comes last: a folder that has it is complete.
FILES = (*(f"{table}.parquet" for table in TABLES), "runs.csv", MANIFEST)


class FolderTakenError(InputError):
    """The folder holds something other than this experiment's results."""


def load(folder: str | os.PathLike[str]) -> Results:
    """The results that `jaxcl run` or `jaxcl.run` stored in a folder."""
    folder = Path(folder).expanduser()
    info = _manifest(folder)
    try:
        return Results(*(pd.read_parquet(folder / f"{table}.parquet") for table in TABLES), info=info)  # type: ignore[misc]
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"The results in {folder} are damaged ({error}). Run the experiment into a new folder."
        ) from None


@contextlib.contextmanager
def claim(folder: Path, identity: dict[str, Any] | None) -> Iterator[Results | None]:
    """Holds a folder for one experiment, and gives that experiment's results if they are there.

    An experiment with a user's own code has no `identity`, as nothing shows that the code is unchanged.
    """
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise FolderTakenError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        yield _stored(folder, identity)
    finally:
        lock.release()


def write(folder: Path, results: Results) -> None:
    """Into a claimed, free folder. The files appear only when all are whole."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as name:
        draft = Path(name)
        for table in TABLES:
            getattr(results, table).to_parquet(draft / f"{table}.parquet", index=False)
        _as_text(results.runs).to_csv(draft / "runs.csv", index=False)
        (draft / MANIFEST).write_text(json.dumps(results.info, indent=1), encoding="utf-8")
        for file in FILES:
            (draft / file).replace(folder / file)


def _stored(folder: Path, identity: dict[str, Any] | None) -> Results | None:
    present = [file for file in FILES if (folder / file).exists()]
    if not present:
        return None
    if MANIFEST not in present:
        reason = f"a {present[0]} that is not part of complete results"
    elif identity is None or (stored := _manifest(folder)["identity"]) is None:
        reason = "results, and with a user's own code nothing shows that the experiment is the same"
    elif difference := _difference(stored, identity):
        reason = f"a different experiment ({difference})"
    else:
        return load(folder)
    raise FolderTakenError(
        f"{folder} holds {reason}. Nothing was changed. Choose another folder, or move this one."
    )


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        info = json.loads((folder / MANIFEST).read_bytes())
        version = int(info["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise FolderTakenError(
            f"{folder} holds no jaxcl results: its {MANIFEST} is missing or unreadable."
        ) from None
    if version > FORMAT_VERSION:
        raise FolderTakenError(
            f"{folder} is in format {version}, and this jaxcl reads {FORMAT_VERSION}. Upgrade jaxcl."
        )
    return info


def _difference(stored: Any, wanted: Any, path: str = "") -> str | None:
    """The first setting that differs."""
    if stored == wanted:
        return None
    if isinstance(stored, dict) and isinstance(wanted, dict):
        pairs = [(name, stored.get(name), wanted.get(name)) for name in stored | wanted]
    elif isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        pairs = list(zip(map(str, range(len(stored))), stored, wanted, strict=True))
    else:
        return f"{path[1:]} was {json.dumps(stored):.60} and is now {json.dumps(wanted):.60}"
    return next(filter(None, (_difference(old, new, f"{path}.{name}") for name, old, new in pairs)), path[1:])


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    """A name that a spreadsheet would run as a formula gets the apostrophe that marks text."""
    text = table.columns.difference(table.select_dtypes(["number", "bool"]).columns)
    return table.assign(**{name: table[name].replace(r"^(\s*[=+\-@])", r"'\1", regex=True) for name in text})
