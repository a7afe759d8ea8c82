import sys

import numpy as np
import pytest
from PIL import Image

from fedmlx import FedmlxError, Schema
from fedmlx.data.readers import read

GREY = Schema(image=(1, 2, 1), classes=["ant", "cat", "dog"])


@pytest.fixture
def cats(tmp_path):
    (tmp_path / "cat").mkdir()
    return tmp_path / "cat"


def test_images_are_resized_and_labelled_in_sorted_order_without_clutter(cats, tmp_path):
    (tmp_path / "Dog").mkdir()
    (tmp_path / "__MACOSX").mkdir()
    for name, colour in {"Dog/a.png": "blue", "cat/b.PNG": "lime", "cat/a.bmp": "red"}.items():
        Image.new("RGB", (5, 7), colour).save(tmp_path / name)
    for name in ".DS_Store", "README.md", "cat/Thumbs.db", "cat/._a.bmp", "cat/Icon\r":
        (tmp_path / name).write_text("clutter")
    x, y = read(tmp_path, Schema(image=(2, 3, 3), classes=GREY.classes))
    assert (x.shape, x.dtype, y.dtype) == ((3, 2, 3, 3), np.float32, np.int32)
    assert (x[:, 0, 0].tolist(), y.tolist()) == ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [1, 1, 2])


def test_an_image_is_turned_as_its_exif_says(cats, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise, which takes the top to the right
    Image.fromarray(np.array([[255], [0]], np.uint8)).save(cats / "a.png", exif=exif)
    assert read(tmp_path, GREY)[0].ravel().tolist() == [0, 1]


def test_sixteen_bits_are_scaled_and_transparency_is_white(cats, tmp_path):
    Image.fromarray(np.array([[13107, 65535]], np.uint16)).save(cats / "a.png")
    Image.new("RGBA", (2, 1), (0, 0, 0, 0)).save(cats / "b.png")
    assert read(tmp_path, GREY)[0].ravel().tolist() == pytest.approx([0.2, 1, 1, 1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("cat/a.heic", "cannot be read as an image"), ("a.png", "has no class"), ("fox/a.png", "'fox' is not a class")],
)
def test_a_file_that_cannot_be_an_example_is_not_skipped(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("junk")
    with pytest.raises(FedmlxError, match=message):
        read(tmp_path, GREY)


def test_a_folder_without_a_schema_shows_what_to_declare(cats, tmp_path):
    with pytest.raises(FedmlxError, match=r"Schema\(image=.*Folders found: 'cat'"):
        read(tmp_path, Schema())


def test_without_pillow_the_message_says_how_to_install_it(cats, tmp_path, monkeypatch):
    (cats / "a.png").touch()
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(FedmlxError, match=r'pip install "\.\[images\]"'):
        read(tmp_path, GREY)
