"""Reads config files: presets, relative paths and overrides from the command line."""

import importlib.resources
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxcl.data import is_named
from jaxcl.errors import InputError, listed

Table = dict[str, Any]


def presets() -> dict[str, Any]:
    files = importlib.resources.files("jaxcl").joinpath("presets").iterdir()
    return {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}


def read_config(config: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Table:
    """The tables of a TOML file or a preset, with `overrides` such as "train.epochs=3" applied."""
    path = Path(config).expanduser()
    file = path if path.is_file() else presets().get(str(config))
    if file is None:
        raise InputError(
            f"There is no config file {str(config)!r}. Give a TOML file or a preset: {listed(presets())}."
        )
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{config} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, OSError) as error:
        raise InputError(f"{config} cannot be read as TOML: {error}.") from None
    _anchor_paths(table, path.parent)
    return overridden(table, overrides)


def overridden(table: Table, overrides: Iterable[str]) -> Table:
    for override in overrides:
        _override(table, override)
    return table


def with_absolute_paths(table: Table) -> Table:
    """A copy that can be written to any folder."""
    copied = {name: dict(part) if isinstance(part, dict) else part for name, part in table.items()}
    _anchor_paths(copied, Path.cwd())
    return copied


def _anchor_paths(table: Table, folder: Path) -> None:
    """Paths in a file are relative to that file."""

    def anchor(section: Any, option: str, is_path: Callable[[str], bool]) -> None:
        def anchored(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: anchored(part) for name, part in value.items()}
            if isinstance(value, list):
                return [anchored(part) for part in value]
            return (
                str(folder / Path(value).expanduser()) if isinstance(value, str) and is_path(value) else value
            )

        if isinstance(section, dict) and option in section:
            section[option] = anchored(section[option])

    anchor(table.get("data"), "source", lambda source: not is_named(source))
    anchor(table.get("data"), "test", bool)
    anchor(table.get("data"), "embed", _names_a_file)
    anchor(table.get("model"), "kind", _names_a_file)
    anchor(table.get("model"), "weights", bool)
    for method in table["methods"].values() if isinstance(table.get("methods"), dict) else ():
        anchor(method, "kind", _names_a_file)


def _names_a_file(reference: str) -> bool:
    return ".py:" in reference


def _override(table: Table, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=3; got {override!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    *sections, option = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"--set {key}: {section} is a value, not a table.")
    # TOML cannot unset a value, and these two exclude each other.
    if sections[-1:] == ["train"]:
        table.pop({"epochs": "steps", "steps": "epochs"}.get(option, ""), None)
    table[option] = value
