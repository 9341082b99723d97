import numpy as np
import pytest
from PIL import Image

from jaxcl.data import Data
from jaxcl.errors import InputError


def write(folder, classes=("cat", "dog"), mode="RGB"):
    """Two images of 4 × 6 a class. The first channel of each is 10 × class + number."""
    for place, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(2):
            value = 10 * place + number
            image = Image.new(mode, (6, 4), value if mode == "L" else (value, 100, 200))
            image.save(folder / name / f"{number}.png")


def test_class_folders(tmp_path):
    write(tmp_path, ("car", "train"))
    for clutter in (".DS_Store", "car/._0.png", "car/Thumbs.db", "README.md"):
        (tmp_path / clutter).touch()
    data = Data(source=tmp_path).load()
    assert (data.x.shape, data.x.dtype, data.test_given) == ((4, 4, 6, 3), np.uint8, False)
    assert data.x[:, 0, 0].tolist() == [[value, 100, 200] for value in (0, 1, 10, 11)]
    assert (data.classes, data.y.tolist()) == (("car", "train"), [0, 0, 1, 1])


@pytest.mark.parametrize("name", ["test", "Val"])
def test_a_test_folder(tmp_path, name):
    write(tmp_path / "train", ("9", "10"), "L")
    write(tmp_path / name, ("10",), "L")
    data = Data(source=tmp_path).load()
    assert (data.x.shape, data.classes) == ((6, 4, 6), (9, 10))
    assert (data.y.tolist(), data.is_test.tolist()) == ([1, 1, 0, 0, 1, 1], [False] * 4 + [True] * 2)
    assert Data(source=tmp_path / "train", test=tmp_path / name).load().fingerprint == data.fingerprint
    with pytest.raises(InputError, match="its own test set"):
        Data(source=tmp_path, test=tmp_path / name).load()


def test_unequal_sizes_need_image_size(tmp_path):
    write(tmp_path)
    Image.new("L", (9, 9), 7).save(tmp_path / "dog" / "1.png")
    with pytest.raises(InputError, match="image_size"):
        Data(source=tmp_path).load()
    x = Data(source=tmp_path, image_size=[2, 3]).load().x
    assert (x.shape, x[3, 1, 2].tolist()) == ((4, 2, 3, 3), [7, 7, 7])
    with pytest.raises(InputError, match="limit"):
        Data(source=tmp_path, image_size=100_000).load()


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    write(tmp_path)
    Image.new("RGBA", (6, 4), (0, 0, 0, 0)).save(tmp_path / "cat" / "0.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (4, 6)).save(tmp_path / "dog" / "2.jpg", exif=turned)
    x = Data(source=tmp_path).load().x
    assert x.shape == (5, 4, 6, 3)
    assert (x[0] == 255).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: (folder / "cat/0.png").write_bytes((folder / "cat/0.png").read_bytes()[:50]),
            "0.png",
        ),
        (lambda folder: (folder / "cat/2.heic").touch(), "cannot be read as an image"),
        (lambda folder: Image.new("I;16", (6, 4)).save(folder / "cat/0.png"), "8 bits"),
        (lambda folder: (folder / "cat/0.png").rename(folder / "0.png"), "no class folder"),
        (lambda folder: (folder / "bird").mkdir(), "holds no images"),
        (lambda folder: write(folder / "train"), "beside train/"),
    ],
)
def test_bad_folders_are_refused(tmp_path, spoil, message):
    write(tmp_path)
    spoil(tmp_path)
    with pytest.raises(InputError, match=message):
        Data(source=tmp_path).load()
