"""Folders of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxcl.data.rows import Rows
from jaxcl.errors import InputError, listed

NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)(?:[-_.]idx\d[-_.]ubyte|\.idx)(?:\.gz)?", re.I)
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

Files = dict[tuple[str, str], Path]
"""The files of one dataset by ("train" or "test", "images" or "labels")."""


def find(source: Path) -> Files:
    """The IDX files in a folder, or those that belong with the one file given. Empty if there are none."""
    if source.is_file():
        chosen = NAME.fullmatch(source.name)
        return _sets(source.parent, "*")[source.parent, chosen[1]] if chosen else {}
    # torchvision keeps the files in raw/ or NAME/raw/, and some archives give each file a folder.
    for pattern in ("*", "*ubyte/*", "raw/*", "*/raw/*"):
        sets = list(_sets(source, pattern).values())
        if len(sets) > 1:
            examples = listed(next(iter(files.values())).relative_to(source) for files in sets)
            raise InputError(
                f"{source} holds several datasets. Give one file of yours as the source: {examples}."
            )
        if sets and (len(sets[0]) == 4 or pattern != "*" or not _sets(source, "*ubyte/*")):
            return sets[0]
    return {}


def content(path: Path) -> bytes:
    """The file's bytes, decompressed. Browsers unpack a .gz without renaming it, so the name is no guide."""
    stored = path.read_bytes()
    try:
        return gzip.decompress(stored) if stored.startswith(b"\x1f\x8b") else stored
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or corrupt ({error}). Fetch it again.") from None


def read_idx(files: Files, read: Callable[[Path], bytes] = content) -> list[Rows]:
    splits = ("train", "test") if any(split == "test" for split, _ in files) else ("train",)
    for split in splits:
        for role in ("images", "labels"):
            if (split, role) not in files:
                found = next(iter(files.values()))
                raise InputError(f"The IDX file of {split} {role} is missing. Put it beside {found}.")
    arrays = {key: _parse(path, read(path)) for key, path in files.items()}
    return [Rows(arrays[split, "images"], arrays[split, "labels"]) for split in splits]


def _sets(folder: Path, pattern: str) -> dict[tuple[Path, str], Files]:
    sets: dict[tuple[Path, str], Files] = {}
    for path in sorted(folder.glob(pattern)):
        if (name := NAME.fullmatch(path.name)) and not path.name.startswith(".") and path.is_file():
            home = folder if path.parent.name.endswith("ubyte") else path.parent
            split = "train" if name[2].lower() == "train" else "test"
            sets.setdefault((home, name[1]), {}).setdefault((split, name[3].lower()), path)
    return sets


def _parse(path: Path, raw: bytes) -> np.ndarray:
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _TYPES or not 0 < raw[3] <= 8:
        raise InputError(f"{path} is not an IDX file: its header is wrong. Fetch it again.")
    dtype, start = np.dtype(_TYPES[raw[2]]), 4 + 4 * raw[3]
    shape = [int.from_bytes(raw[place : place + 4], "big") for place in range(4, start, 4)]
    size = start + math.prod(shape) * dtype.itemsize
    if len(raw) != size:
        raise InputError(
            f"{path} is truncated or corrupt: it has {len(raw):,} bytes but its header says {size:,}. "
            "Fetch it again."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)
