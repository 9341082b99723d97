"""Finds the object that a config names as "file.py:NAME" or "package.module:NAME"."""

import importlib
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxcl.errors import InputError, unknown


def imported(reference: str, what: str, suits: Callable[[Any], bool] = callable) -> Any:
    where, _, name = reference.rpartition(":")
    try:
        names = (
            runpy.run_path(where, run_name=Path(where).stem)
            if where.endswith(".py")
            else vars(importlib.import_module(where))
        )
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"Cannot import {where or reference}: {error}. Name it as FILE.py:NAME or MODULE:NAME."
        ) from None
    found = {key: each for key, each in names.items() if suits(each)}
    if name not in found:
        raise unknown(f"{what} in {where}", name, found)
    return found[name]
