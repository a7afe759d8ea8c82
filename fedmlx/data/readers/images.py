"""Folders of images, with one folder a class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedmlx.data.readers.name_matching import class_indices, normalized, quoted
from fedmlx.data.schema_fields import SchemaFields
from fedmlx.errors import FedmlxError, needs_extra

# Named, because Pillow hands some of its other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
# Whatever is not known clutter must be an image: skipping by suffix would silently drop an iPhone's HEIC photos.
_CLUTTER_FOLDERS = {"__macosx", "@eadir"}
_CLUTTER_FILES = {"icon", "readme", "license"}
_CLUTTER_SUFFIXES = {".db", ".ini", ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae"}


def read(path: Path, schema: SchemaFields) -> tuple[np.ndarray, ...]:
    entries = _entries(path)
    folders = [entry for entry in entries if entry.is_dir()]
    names = [folder.name for folder in folders]
    if schema.image is None or not schema.classes:
        raise FedmlxError(
            f"{path} is a folder, which is read as images by class, so the task must declare their size and every "
            "client's classes: Task(..., schema=Schema(image=(32, 32, 3), classes=[...])). "
            f"For other data, give a file. Folders found: {quoted(names)}"
        )
    if loose := [entry for entry in entries if not entry.is_dir()]:
        raise FedmlxError(
            f"{loose[0]} has no class; move it out, or into a folder named for one: {quoted(schema.classes)}"
        )
    indices = class_indices(names, schema.classes, lambda row: str(folders[row]))
    examples = [(file, index) for folder, index in zip(folders, indices, strict=True) for file in _files(folder)]
    x = np.empty((len(examples), *schema.image), np.float32)
    for row, (file, _) in enumerate(examples):
        x[row] = _pixels(file, *schema.image)
    return x, np.array([index for _, index in examples], np.int32)


def _entries(folder: Path) -> list[Path]:
    """What people put in `folder`, in an order that is the same on every file system."""
    return sorted(filter(_is_data, folder.iterdir()), key=lambda entry: (normalized(entry.name), entry.name))


def _is_data(entry: Path) -> bool:
    name = normalized(entry.name)
    if entry.is_dir():
        return not name.startswith(".") and name not in _CLUTTER_FOLDERS
    return not name.startswith(".") and name not in _CLUTTER_FILES and entry.suffix.lower() not in _CLUTTER_SUFFIXES


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        yield from _files(entry) if entry.is_dir() else [entry]


def _pixels(file: Path, height: int, width: int, channels: int) -> np.ndarray:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise needs_extra("reading images", "images") from None
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
            # Pillow's conversion clips deeper pixels at 255 instead of scaling them.
            if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
                image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no fixed range")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FedmlxError(
            f"{file} cannot be read as an image ({error}); save it as JPEG or PNG, or move it out of the folder"
        ) from error
    return np.asarray(image, np.float32).reshape(height, width, channels) / 255
