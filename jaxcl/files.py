"""Files that appear whole or not at all, and whose damage shows when they are read."""

import gzip
import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.errors import InputError

DRAFT = ".draft-"


class DamagedError(Exception):
    """A file of jaxcl's own is missing, cut short or altered."""


class DamagedResultsError(InputError):
    """The tables of a finished sweep cannot be read."""


def write_whole(file: Path, content: bytes) -> None:
    draft = file.with_name(f"{DRAFT}{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_packed(file: Path, value: Any) -> None:
    """As gzipped JSON, which keeps every bit of a float and has a checksum."""
    write_whole(
        file, gzip.compress(json.dumps(value, default=lambda each: np.asarray(each).tolist()).encode(), 1)
    )


def read_packed(file: Path) -> Any:
    try:
        return json.loads(gzip.decompress(file.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DamagedError(error) from None
