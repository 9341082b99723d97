"""Where named datasets are kept, and how their files get there."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from jaxcl.errors import InputError

_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 5, 30


def data_folder() -> Path:
    return Path(os.environ.get("JAXCL_DATA_DIR") or platformdirs.user_cache_path("jaxcl")).expanduser()


def download(name: str, url: str, files: Sequence[str], verify: Callable[[Path], object]) -> None:
    """Fetches `files` into the folder of `name`. Each gets its final name only once `verify` accepts it."""
    import pooch

    folder = data_folder() / name
    if mirror := os.environ.get("JAXCL_MIRROR"):
        url = f"{mirror.rstrip('/')}/{name}/"
    fetch = pooch.HTTPDownloader(progressbar=True, timeout=(_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            for file in files:
                fetch(url + file, str(Path(scratch, file)), None)
                verify(Path(scratch, file))
                Path(scratch, file).replace(folder / file)
    except (OSError, InputError) as error:
        absent = ", ".join(file for file in files if not (folder / file).exists())
        raise InputError(
            f"Could not download {name}: {_cause(error)}. Put {absent} from {url} in {folder}, "
            "or set JAXCL_DATA_DIR to another folder."
        ) from None


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return "what arrived does not match its checksum"
    if (response := getattr(error, "response", None)) is not None:
        return f"the server answered {response.status_code}"
    return getattr(error, "strerror", None) or "the connection failed"
