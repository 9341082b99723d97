"""The one error that a mistake in the user's input raises."""

import contextlib
import difflib
import json
from collections.abc import Iterable, Iterator
from typing import Any


class InputError(Exception):
    """A mistake in the user's settings or data. The message names the cause and the fix."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Puts the place in the config before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with the closest one as a suggestion."""
    names = {str(candidate).casefold(): str(candidate) for candidate in known}
    close = difflib.get_close_matches(str(name).casefold(), names, n=1)
    if close:
        return InputError(f"Unknown {what} {name!r}. Did you mean {names[close[0]]!r}?")
    choices = f"Choose from: {listed(names.values(), 30)}." if names else "There is none to choose from."
    return InputError(f"Unknown {what} {name!r}. {choices}")


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def differences(stored: Any, wanted: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The path of each place in which two JSON values differ, with the difference in words."""
    if stored == wanted:
        return
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for name in stored | wanted:
            yield from differences(stored.get(name), wanted.get(name), f"{path}.{name}")
    elif isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        for place, pair in enumerate(zip(stored, wanted, strict=True)):
            yield from differences(*pair, f"{path}.{place}")
    else:
        yield path[1:], f"{path[1:]} was {json.dumps(stored):.60} and is now {json.dumps(wanted):.60}"
