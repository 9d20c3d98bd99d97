"""Reads the rows of .npy and .npz files without loading them whole."""

import contextlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qat.errors import QatError, first_line


class StoredArray:
    """A .npy file, or the `member` of a .npz file."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        with self._opened() as file:
            read = (
                npy.read_array_header_1_0
                if npy.read_magic(file)[0] == 1
                else npy.read_array_header_2_0
            )
            self.shape, self._by_columns, self.dtype = read(file)
            self._start = file.tell()
            if self.dtype.kind not in "biuf":
                raise ValueError(f"it holds {self.dtype.name}, not numbers")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            if self._member is None:
                with self._path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                    yield member
        except Exception as error:
            raise QatError(f"cannot read {self._path} as an array: {first_line(error)}") from None

    def rows(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Rising indices are quickest, since a compressed file cannot go back."""
        size = self.dtype.itemsize * int(np.prod(self.shape[1:]))
        with self._opened() as file:
            if self._by_columns:  # A row is then spread over the whole file.
                yield from npy.read_array(file)[list(indices)]
                return
            for index in indices:
                file.seek(self._start + int(index) * size)
                if len(content := file.read(size)) < size:
                    raise ValueError("it is cut short")
                yield np.frombuffer(content, self.dtype).reshape(self.shape[1:])


def members(path: Path) -> dict[str, StoredArray]:
    if path.suffix.lower() == ".npy":
        return {path.stem: StoredArray(path)}
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
    except (OSError, zipfile.BadZipFile) as error:
        raise QatError(f"cannot read {path} as a .npz file: {first_line(error)}") from None
    return {name.removesuffix(".npy"): StoredArray(path, name) for name in names}
