"""Small sets of grey images, scaled to [0, 1]."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qat.errors import QatError

LARGEST_FILE = 2**30  # Bytes, unpacked.


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Data(NamedTuple):
    train: Split
    test: Split


def digits() -> Data:
    """The UCI handwritten digits of E. Alpaydin and C. Kaynak; every fourth is kept for testing."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise QatError("the digits come with scikit-learn: pip install scikit-learn") from None
    source = load_digits()
    images = (source.images / 16).astype(np.float32).repeat(2, 1).repeat(2, 2)[..., None]
    test = np.arange(len(images)) % 4 == 0
    return Data(*(Split(images[part], source.target[part]) for part in (~test, test)))


def _read_idx(folder: Path, stem: str, rank: int) -> np.ndarray:
    names = [f"{stem}{mark}idx{rank}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise QatError(f"{folder} has no {names[0]} or {names[1]}")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if file.read(4) != bytes([0, 0, 8, rank]):
                raise ValueError("it does not start like one")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            if not 0 < math.prod(shape) <= LARGEST_FILE:
                raise ValueError(f"its shape {shape} is empty or above the limit of 1 GiB")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise QatError(f"{path} is no complete MNIST-format file: {error}") from None


def mnist_format(folder: str) -> Data:
    splits = []
    for prefix in ("train", "t10k"):
        images = _read_idx(Path(folder), f"{prefix}-images", 3)
        labels = _read_idx(Path(folder), f"{prefix}-labels", 1)
        if len(images) != len(labels):
            raise QatError(f"{folder} has {len(images)} {prefix} images but {len(labels)} labels")
        splits.append(Split(images[..., None] / np.float32(255), labels.astype(np.int64)))
    if len({split.images.shape[1:] for split in splits}) > 1:
        raise QatError(f"the training and test images in {folder} differ in size")
    return Data(*splits)
