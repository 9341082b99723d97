"""Settings as they are recorded with results, and whether a user's code is among them."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import tomli_w

from jaxcl.options import Options, Sweep, Tune, parts_of


def as_json(value: Any) -> Any:
    """Settings as plain data, defaults included. A user's own object is recorded by its name."""
    if isinstance(value, Options):
        return {"kind": _name(type(value))} | as_json(value.recorded())
    if isinstance(value, Sweep):
        return {(value.scale or "tune") if isinstance(value, Tune) else "sweep": as_json(value.values)}
    if isinstance(value, dict):
        return {name: as_json(part) for name, part in value.items()}
    if type(value) in (tuple, list):
        return [as_json(part) for part in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return _name(value if hasattr(value, "__qualname__") else type(value))


def as_toml(tables: Mapping[str, Any]) -> str | None:
    """None if the tables hold arrays or other objects."""
    try:
        return tomli_w.dumps(tables)
    except TypeError:
        return None


def holds_user_code(value: Any) -> bool:
    """Whether the settings hold a class or function whose behaviour its name does not settle."""
    if isinstance(value, Sweep):
        return holds_user_code(value.values)
    if isinstance(value, Options) and type(value).__module__.partition(".")[0] != "jaxcl":
        return True
    if isinstance(value, Options) or type(value) is tuple:
        return any(holds_user_code(part) for part in parts_of(value).values())
    return not (value is None or isinstance(value, str | int | float | PurePath))


def _name(owner: Any) -> str:
    return owner.__name__ if owner.__module__.startswith("jaxcl.") else f"{owner.__module__}:{owner.__name__}"
