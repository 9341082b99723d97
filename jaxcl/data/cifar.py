"""CIFAR-10 and CIFAR-100 in their binary layout, unpacked or as the archive."""

import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from jaxcl.data.rows import Rows
from jaxcl.errors import InputError, listed


@dataclass(frozen=True)
class Layout:
    folder: str
    files: tuple[str, ...]
    """The training files, then the test file."""
    label_bytes: int
    """CIFAR-100 stores the coarse label before the fine one."""
    classes: int


CIFAR10 = Layout(
    "cifar-10-batches-bin", (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"), 1, 10
)
CIFAR100 = Layout("cifar-100-binary", ("train.bin", "test.bin"), 2, 100)
_PICKLES = ("data_batch_1", "cifar-10-batches-py", "cifar-100-python", "cifar-10*-python.tar.gz")


def find(folder: Path, layouts: tuple[Layout, ...] = (CIFAR10, CIFAR100)) -> tuple[Path, Layout] | None:
    """Where the unpacked files lie, in `folder` or in the subfolder that the archive makes."""
    found = [
        (home, layout)
        for layout in layouts
        for home in (folder, folder / layout.folder)
        if any((home / name).is_file() for name in layout.files)
    ]
    if len({layout for _, layout in found}) > 1:
        raise InputError(f"{folder} holds both CIFAR-10 and CIFAR-100. Give the folder of one as the source.")
    return found[0] if found else None


def refuse_pickles(folder: Path) -> None:
    cifar100 = all((folder / name).is_file() for name in ("train", "test", "meta"))
    if cifar100 or any(any(folder.glob(pattern)) for pattern in _PICKLES):
        raise InputError(
            f"{folder} holds the Python version of CIFAR, which is never loaded because unpickling can run "
            'code. Use the binary version, or source = "cifar10" or "cifar100" to download it.'
        )


def read_folder(folder: Path, layout: Layout) -> list[Rows]:
    if absent := [name for name in layout.files if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {listed(absent)}. Unpack the whole CIFAR archive there.")
    return _split(
        [_records(folder / name, (folder / name).read_bytes(), layout) for name in layout.files], layout
    )


def read_archive(path: Path, layout: Layout) -> list[Rows]:
    """Reads an archive whose checksum is right. Nothing is unpacked, so its folder may be read-only."""
    records = {}
    with tarfile.open(path, "r|gz", bufsize=2**20) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in layout.files and (file := archive.extractfile(member)):
                records[name] = _records(path / name, file.read(), layout)
    return _split([records[name] for name in layout.files], layout)


def _records(path: Path, raw: bytes, layout: Layout) -> np.ndarray:
    width = layout.label_bytes + 3 * 32 * 32
    if not raw or len(raw) % width:
        raise InputError(
            f"{path} is truncated or not CIFAR: its {len(raw):,} bytes are not whole records of {width:,}. "
            "Fetch it again."
        )
    records = np.frombuffer(raw, np.uint8).reshape(-1, width)
    if (label := records[:, layout.label_bytes - 1].max()) >= layout.classes:
        raise InputError(f"{path} is corrupt: CIFAR-{layout.classes} has no label {label}. Fetch it again.")
    return records


def _split(files: list[np.ndarray], layout: Layout) -> list[Rows]:
    parts = []
    for records in (np.concatenate(files[:-1]), files[-1]):
        planes = records[:, layout.label_bytes :].reshape(-1, 3, 32, 32)
        parts.append(Rows(np.stack([*planes.swapaxes(0, 1)], axis=-1), records[:, layout.label_bytes - 1]))
    return parts
