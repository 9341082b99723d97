"""The one error that a mistake in the user's input raises."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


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
