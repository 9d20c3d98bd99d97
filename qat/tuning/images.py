"""Reads a folder of images, whose subfolders are labels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qat.errors import QatError, first_line

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path) -> list[Path]:
    found, seen = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        is_new = os.path.realpath(parent) not in seen
        seen.add(os.path.realpath(parent))
        subfolders[:] = [name for name in subfolders if is_new and not _is_stray(name)]
        paths = (Path(parent, name) for name in names if is_new and not _is_stray(name))
        found += [path for path in paths if path.suffix.lower() in _SUFFIXES]
    if not found:
        raise QatError(f"{folder} holds no images; they end in {', '.join(sorted(_SUFFIXES))}")
    return sorted(found)


def class_names(folder: Path, paths: Sequence[Path]) -> list[str] | None:
    """Each image's subfolder, or None unless all images are in one of several."""
    parts = [path.relative_to(folder).parts for path in paths]
    names = [one[0] for one in parts]
    return names if min(map(len, parts)) > 1 and len(set(names)) > 1 else None


def read_image(path: Path, shape: Sequence[int | None], resize: str | None) -> np.ndarray:
    """As [height, width, channels]. A size of None keeps the image's own."""
    height, width, channels = shape
    if channels not in _MODES:
        raise QatError(
            f"an image has 1, 3 or 4 channels, but the model takes {channels}; give arrays"
        )
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # Converting would clip it at 255.
                raise ValueError("it has more than 8 bits per value; give arrays")
            image = image.convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QatError(f"cannot read the image {path}: {first_line(error)}") from None
    size = (width or image.width, height or image.height)
    if image.size != size:
        if resize is None:
            raise QatError(
                f"{path} is {image.width}x{image.height}, but the model takes {size[0]}x{size[1]}; "
                "say how to fit it with --resize stretch or --resize crop"
            )
        fit = ImageOps.fit if resize == "crop" else Image.Image.resize
        image = fit(image, size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))
