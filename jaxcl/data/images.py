"""Folders of images with one subfolder for each class."""

import math
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxcl.data.rows import Rows, check_size
from jaxcl.errors import InputError, listed

_TEST_FOLDERS = ("test", "val", "valid", "validation")
# Every other file must be an image, so that no example is dropped unnoticed.
_NOT_IMAGES = (".txt", ".md", ".csv", ".json", ".xml", ".db", ".ini")
_LAYOUT = "A folder holds IDX or CIFAR files, or images in CLASS/ or in train/CLASS/ and test/CLASS/."


def read_images(source: Path, test: Path | None, size: tuple[int, ...] | None) -> list[Rows]:
    folders = _split_folders(source)
    if test is not None:
        if len(folders) == 2:
            raise InputError(f"{source} has its own test set, {folders[1].name}/. Remove the option `test`.")
        if not test.is_dir():
            raise InputError(f"The test set of an image folder must be an image folder, not {test}.")
        folders.append(test)
    splits = [_examples(folder) for folder in folders]
    paths = [path for split in splits for path, _ in split]
    x, y = _pixels(paths, size), _labels([name for split in splits for _, name in split])
    edge = len(splits[0])
    return [Rows(x[:edge], y[:edge]), Rows(x[edge:], y[edge:])][: len(splits)]


def _visible(path: Path, root: Path) -> bool:
    return not any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(root).parts)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _visible(path, folder))


def _split_folders(source: Path) -> list[Path]:
    folders = {path.name.lower(): path for path in _subfolders(source)}
    # A folder named train that holds images and no folders is a class, as in a set of vehicles.
    if "train" not in folders or not (_subfolders(folders["train"]) or folders.keys() & _TEST_FOLDERS):
        return [source]
    if others := folders.keys() - {"train", *_TEST_FOLDERS}:
        raise InputError(
            f"{source} has {listed(sorted(others))} beside train/. Give {folders['train']} as the source and "
            "the test folder as `test`."
        )
    return [folders[name] for name in ("train", *_TEST_FOLDERS) if name in folders][:2]


def _examples(folder: Path) -> list[tuple[Path, str]]:
    for path in folder.iterdir():
        if path.suffix.lower() in (".png", ".jpg", ".jpeg") and _visible(path, folder):
            raise InputError(f"{path} is in no class folder. {_LAYOUT}")
    examples = []
    for home in _subfolders(folder):
        files = (path for path in home.rglob("*") if path.is_file() and _visible(path, home))
        images = sorted(path for path in files if path.suffix.lower() not in _NOT_IMAGES)
        if not images:
            raise InputError(f"{home} holds no images. {_LAYOUT}")
        examples += [(path, unicodedata.normalize("NFC", home.name)) for path in images]
    if not examples:
        raise InputError(f"{folder} holds no data that can be read. {_LAYOUT} For a table, name its file.")
    return examples


def _labels(names: list[str]) -> np.ndarray:
    """Numbered folders give numbers, so that 10 sorts after 9."""
    distinct = set(names)
    are_numbers = all(name.isdecimal() and len(name) < 19 for name in distinct)
    if are_numbers and len({*map(int, distinct)}) == len(distinct):
        return np.array([int(name) for name in names])
    return np.array(names)


def _pixels(paths: list[Path], size: tuple[int, ...] | None) -> np.ndarray:
    """[rows, height, width] if every image is grey, and else with a last axis for red, green and blue."""
    shape = size or _decode(paths[0], None).shape[:2]
    check_size(f"{len(paths):,} images", 3 * len(paths) * math.prod(shape), "Set a smaller `image_size`.")
    x = np.empty((len(paths), *shape, 3), np.uint8)
    for row, path in enumerate(paths):
        pixels = _decode(path, size)
        if pixels.shape[:2] != shape:
            raise InputError(
                f"{path} has height and width {list(pixels.shape[:2])} but {paths[0]} has {list(shape)}. "
                "Set `image_size` to resize them all."
            )
        x[row] = pixels
    return x[..., 0] if all((image == image[..., :1]).all() for image in x) else x


def _decode(path: Path, size: tuple[int, ...] | None) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            if stored.mode.startswith(("I", "F")):
                raise InputError(
                    f"{path} has more than 8 bits a pixel. Scale such images and give them as arrays."
                )
            image = ImageOps.exif_transpose(stored)
            if image.has_transparency_data:
                # Dropping the alpha channel would lose a black drawing on a clear ground.
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR) if size else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None
