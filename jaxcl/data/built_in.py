"""The datasets that have a name."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxcl.data import cifar, idx
from jaxcl.data.download import data_folder, download
from jaxcl.data.rows import Rows
from jaxcl.errors import InputError

_IDX_FILES = {
    ("train", "images"): "train-images-idx3-ubyte.gz",
    ("train", "labels"): "train-labels-idx1-ubyte.gz",
    ("test", "images"): "t10k-images-idx3-ubyte.gz",
    ("test", "labels"): "t10k-labels-idx1-ubyte.gz",
}


@dataclass(frozen=True)
class IdxSet:
    description: str
    url: str
    checksums: tuple[str, ...]
    """SHA-256 of the four files' content. Distributors repack them, so the compressed bytes vary."""

    def read(self, name: str) -> list[Rows]:
        folder = data_folder() / name
        found = idx.find(folder)
        files = {key: found.get(key, folder / file) for key, file in _IDX_FILES.items()}
        checksums = {
            path.name: checksum for path, checksum in zip(files.values(), self.checksums, strict=True)
        }

        def verified(path: Path) -> bytes:
            content = idx.content(path)
            _verify(name, path, hashlib.sha256(content).hexdigest(), checksums[path.name])
            return content

        if absent := [path.name for key, path in files.items() if key not in found]:
            download(name, self.url, absent, verified)
        return idx.read_idx(files, verified)


@dataclass(frozen=True)
class CifarSet:
    description: str
    layout: cifar.Layout
    archive: str
    checksum: str
    """SHA-256 of the archive."""
    url: str = "https://www.cs.toronto.edu/~kriz/"

    def read(self, name: str) -> list[Rows]:
        folder = data_folder() / name
        if unpacked := cifar.find(folder, (self.layout,)):
            parts = cifar.read_folder(*unpacked)
            if [len(part.x) for part in parts] != [50_000, 10_000]:
                raise InputError(
                    f"The files in {unpacked[0]} are not all of {name}. Delete them to download it."
                )
            return parts

        def verify(path: Path) -> None:
            with path.open("rb") as file:
                _verify(name, path, hashlib.file_digest(file, "sha256").hexdigest(), self.checksum)

        if (folder / self.archive).exists():
            verify(folder / self.archive)
        else:
            download(name, self.url, [self.archive], verify)
        return cifar.read_archive(folder / self.archive, self.layout)


@dataclass(frozen=True)
class Digits:
    description: str

    def read(self, name: str) -> list[Rows]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return [Rows((digits.images / 16).astype(np.float32), digits.target)]


BUILT_IN: dict[str, IdxSet | CifarSet | Digits] = {
    "mnist": IdxSet(
        "70,000 handwritten digits, 28×28 grey, 10 classes",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion_mnist": IdxSet(
        "70,000 pictures of clothing, 28×28 grey, 10 classes",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "cifar10": CifarSet(
        "60,000 photographs, 32×32 colour, 10 classes",
        cifar.CIFAR10,
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": CifarSet(
        "60,000 photographs, 32×32 colour, 100 classes",
        cifar.CIFAR100,
        "cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "digits": Digits("scikit-learn's 1,797 handwritten digits, 8×8 grey, 10 classes; needs no download"),
}


def built_in_name(text: str) -> str | None:
    """The name that `text` spells in any letter case, with or without hyphens and underscores."""
    letters = re.sub("[-_ ]", "", text.casefold())
    return next((name for name in BUILT_IN if name.replace("_", "") == letters), None)


def _verify(name: str, path: Path, found: str, expected: str) -> None:
    if found != expected:
        raise InputError(
            f"{path} does not match the checksum of {name}. Delete it to download it again, or give its "
            "folder as the source to use it as it is."
        )
