"""IDX and CIFAR files, as folders and under their built-in names."""

import dataclasses
import gzip
import hashlib
import os
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest

from jaxcl.data import BUILT_IN, Data, is_named
from jaxcl.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 3, 4), np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 2
NAMES = [f"{split}-{role}-ubyte" for split in ("train", "t10k") for role in ("images-idx3", "labels-idx1")]
CONTENTS = [
    bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    for array in (IMAGES[:6], LABELS[:6], IMAGES[6:], LABELS[6:])
]
CIFAR_FILES = {
    10: [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"],
    100: ["train.bin", "test.bin"],
}


def load(source):
    return Data(source=source).load()


def write_idx(folder, rename=lambda name: name + ".gz"):
    for name, content in zip(NAMES, CONTENTS, strict=True):
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_cifar(folder, classes):
    """Two records a file: the labels, then the red, green and blue planes. Returns the pictures."""
    folder.mkdir(parents=True, exist_ok=True)
    pictures = np.random.default_rng(0).integers(0, 256, (len(CIFAR_FILES[classes]), 2, 32, 32, 3), np.uint8)
    for name, pair in zip(CIFAR_FILES[classes], pictures, strict=True):
        labels = [[9], [4]] if classes == 10 else [[1, 99], [1, 4]]
        planes = [b"".join(picture[..., colour].tobytes() for colour in range(3)) for picture in pair]
        (folder / name).write_bytes(bytes(labels[0]) + planes[0] + bytes(labels[1]) + planes[1])
    return pictures.reshape(-1, 32, 32, 3)


def assert_is_the_idx_set(data):
    np.testing.assert_array_equal(data.x, IMAGES, strict=True)
    assert data.y.tolist() == LABELS.tolist()
    assert data.is_test.tolist() == [False] * 6 + [True] * 4


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"MNIST/raw/{name}",
        lambda name: f"{name}/{name}",
        lambda name: f"emnist-digits-{name.replace('t10k', 'test')}.gz",
    ],
)
def test_idx_layouts(tmp_path, rename):
    write_idx(tmp_path, rename)
    assert_is_the_idx_set(load(tmp_path))


def test_one_file_picks_its_set_among_several(tmp_path):
    write_idx(tmp_path, "emnist-digits-{}".format)
    (tmp_path / f"emnist-letters-{NAMES[0]}").touch()
    with pytest.raises(InputError, match="several datasets"):
        load(tmp_path)
    assert_is_the_idx_set(load(tmp_path / f"emnist-digits-{NAMES[0]}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONTENTS[0][:-1], "truncated"),
        (CONTENTS[0] + b"\0", "truncated or corrupt"),
        (gzip.compress(CONTENTS[0], mtime=0)[:-9], "truncated"),
        (b"<html>", "not an IDX file"),
        (CONTENTS[2], "4 rows"),
        (None, "train images is missing"),
    ],
    ids=["short", "long", "short gzip", "web page", "other count", "absent"],
)
def test_damaged_idx_is_refused(tmp_path, content, message):
    write_idx(tmp_path, str)
    path = tmp_path / NAMES[0]
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("classes", "folder"), [(10, "cifar-10-batches-bin"), (100, ".")])
def test_cifar_folders(tmp_path, classes, folder):
    pictures = write_cifar(tmp_path / folder, classes)
    data = load(tmp_path)
    np.testing.assert_array_equal(data.x, pictures, strict=True)
    assert (data.classes, data.y[:2].tolist(), data.is_test.sum()) == ((4, classes - 1), [1, 0], 2)


def test_damaged_or_pickled_cifar_is_refused(tmp_path):
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(InputError, match="Python version"):
        load(tmp_path)
    write_cifar(tmp_path, 10)
    (tmp_path / "data_batch_3.bin").write_bytes(bytes(5000))
    with pytest.raises(InputError, match="truncated"):
        load(tmp_path)
    (tmp_path / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match=r"lacks data_batch_3\.bin"):
        load(tmp_path)


@pytest.fixture
def home(tmp_path, monkeypatch, mirror):
    """An empty data folder, with the small IDX set in the place of Fashion-MNIST."""
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in CONTENTS)
    small = dataclasses.replace(BUILT_IN["fashion_mnist"], checksums=checksums)
    monkeypatch.setitem(BUILT_IN, "fashion_mnist", small)
    monkeypatch.setenv("JAXCL_DATA_DIR", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_name_is_downloaded_once(home, mirror):
    write_idx(mirror / "fashion_mnist")
    assert_is_the_idx_set(load("Fashion-MNIST"))
    assert {path.name for path in (home / "fashion_mnist").iterdir()} == {name + ".gz" for name in NAMES}
    (mirror / "fashion_mnist").rename(mirror / "gone")
    assert_is_the_idx_set(load("fashionmnist"))


def test_a_cut_download_is_not_kept(home, mirror):
    write_idx(mirror / "fashion_mnist")
    served = mirror / "fashion_mnist" / f"{NAMES[0]}.gz"
    served.write_bytes(served.read_bytes()[:50])
    with pytest.raises(InputError, match="checksum"):
        load("fashion_mnist")
    assert not list((home / "fashion_mnist").iterdir())


def test_files_that_are_present_are_verified_too(home):
    write_idx(home / "fashion_mnist", str)
    assert_is_the_idx_set(load("fashion_mnist"))
    (home / "fashion_mnist" / NAMES[1]).write_bytes(CONTENTS[1][:-1] + b"\0")
    with pytest.raises(InputError, match="checksum"):
        load("fashion_mnist")


def test_offline_the_error_says_which_files_to_put_where(home, monkeypatch):
    with pytest.raises(InputError, match="answered 404"):
        load("mnist")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("JAXCL_MIRROR", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="connection failed") as error:
            load("mnist")
    assert all(part in str(error.value) for part in (*NAMES, str(home / "mnist")))


def test_cifar_is_downloaded_as_its_archive(tmp_path, home, mirror, monkeypatch):
    pictures = write_cifar(tmp_path / "cifar-10-batches-bin", 10)
    archive = mirror / "cifar10" / "cifar-10-binary.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as packed:
        for name in reversed(CIFAR_FILES[10]):
            packed.add(tmp_path / "cifar-10-batches-bin" / name, f"cifar-10-batches-bin/{name}")
    with pytest.raises(InputError, match="checksum"):
        load("cifar10")
    small = dataclasses.replace(
        BUILT_IN["cifar10"], checksum=hashlib.sha256(archive.read_bytes()).hexdigest()
    )
    monkeypatch.setitem(BUILT_IN, "cifar10", small)
    np.testing.assert_array_equal(load("CIFAR-10").x, pictures)
    write_cifar(home / "cifar10", 10)
    with pytest.raises(InputError, match="not all of cifar10"):
        load("cifar10")


def test_names_and_paths_are_told_apart():
    assert all(map(is_named, ["MNIST", "cifar-100", "digits", "tfds:iris"]))
    assert not any(map(is_named, ["./mnist", "mnist.npz", "data/digits"]))


def test_digits():
    data = load("digits")
    assert (data.x.shape, data.x.dtype, data.x.min(), data.x.max()) == ((1797, 8, 8), np.float32, 0, 1)
    assert (data.classes, data.is_test.sum()) == (tuple(range(10)), 359)


@pytest.mark.parametrize(("name", "first"), [("mnist", [5, 0, 4, 1, 9]), ("fashion_mnist", [9, 0, 0, 3, 0])])
def test_real_files(mirror, name, first):
    folder = Path(os.environ.get("JAXCL_DATA_DIR", "absent"), name)
    if not all((folder / f"{file}.gz").exists() for file in NAMES):
        pytest.skip(f"{name} is not in JAXCL_DATA_DIR")
    data = load(name)
    assert (data.x.shape, data.is_test.sum(), data.y[:5].tolist()) == ((70_000, 28, 28), 10_000, first)
