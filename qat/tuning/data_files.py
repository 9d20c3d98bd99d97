"""Streams a folder of images, or a file of arrays, as preprocessed batches."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.preprocessing import Preprocessing
from qat.tuning import arrays, images

_LABELS = ("labels", "label", "y")
_VALUES_PER_BATCH = 2**20
_LARGEST_BATCH = 32


def _is_channels_first(spec: tf.TensorSpec) -> bool:
    return spec.shape.rank == 4 and spec.shape[1] in (1, 3) and spec.shape[3] not in (1, 3, 4)


class DataFile:
    """Iterating gives one list of arrays per batch. At most `samples` are read, evenly spread."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        specs: Sequence[tf.TensorSpec],
        preprocessing: Preprocessing,
        samples: int,
    ) -> None:
        if not isinstance(samples, int) or samples < 1:
            raise QatError(f"samples is {samples!r}; use an integer of 1 or more")
        self._path, self._specs, self._how = Path(source), specs, preprocessing
        self.labels: np.ndarray | None = None  # Of the samples that are read.
        self.class_count: int | None = None  # Of subfolders, if their order gives the labels.
        self.remark: str | None = None
        self._read: Callable[[], Iterator[Sequence[np.ndarray]]]
        if self._path.is_dir():
            self._open_folder(samples)
        elif self._path.suffix.lower() in (".npy", ".npz"):
            self._open_arrays(samples)
        else:
            problem = "is no data" if self._path.exists() else "does not exist"
            raise QatError(f"{source} {problem}; give a folder of images, a .npy or a .npz file")

    def _choose(self, total: int, samples: int) -> np.ndarray:
        self.total, self.count = total, min(total, samples)
        return np.arange(self.count) * total // self.count

    def _require_scale(self, spec: tf.TensorSpec) -> None:
        if spec.dtype.is_floating and not self._how.states_scale:
            raise QatError(
                f"{self._path} has values from 0 to 255; say what the model takes with --mean and "
                "--std, such as 127.5 and 127.5 for -1 to 1, or 0 and 1 to leave them"
            )

    def _open_folder(self, samples: int) -> None:
        spec = self._specs[0]
        if len(self._specs) > 1 or spec.shape.rank not in (3, 4):
            raise QatError(
                "images suit only a model with one image input; give a .npy or .npz file"
            )
        paths = images.find_images(self._path)
        self._require_scale(spec)
        chosen = self._choose(len(paths), samples)
        # Shuffled, so that no batch has only one class.
        chosen = np.random.default_rng(0).permutation(chosen)
        if names := images.class_names(self._path, paths):
            classes, numbers = np.unique(names, return_inverse=True)
            numbered = all(name.isascii() and name.isdecimal() for name in classes)
            self.labels = (classes.astype(int)[numbers] if numbered else numbers)[chosen]
            self.class_count = None if numbered else len(classes)
        elif len({path.parent for path in paths}) > 1:
            self.remark = (
                "The folders were not used as labels: not every image is in one of several."
            )
        first = _is_channels_first(spec)
        sizes = [*spec.shape[2:], spec.shape[1]] if first else [*spec.shape[1:], 1][:3]

        if self._how.resize and None in sizes:
            raise QatError(
                "the model takes any size, so --resize needs one: --input_shapes 1,224,224,3"
            )

        def read(index: int) -> list[np.ndarray]:
            image = images.read_image(paths[index], sizes, self._how.resize)
            return [
                image.transpose(2, 0, 1)
                if first
                else image[..., 0]
                if spec.shape.rank == 3
                else image
            ]

        self._read = lambda: map(read, chosen)

    def _open_arrays(self, samples: int) -> None:
        stored, names = arrays.members(self._path), [spec.name for spec in self._specs]
        label = next(
            (n for n in _LABELS if n in stored and n not in names and len(stored) > 1), None
        )
        others = [name for name in stored if name != label]
        if not set(names) <= set(others) and (len(others), len(names)) != (1, 1):
            raise QatError(
                f"{self._path} has the arrays {list(stored)}; name them after the inputs {names}, "
                "and any labels 'labels'"
            )
        sources = [stored[name] for name in (names if set(names) <= set(others) else others)]
        for array, spec in zip(sources, self._specs, strict=True):
            grey = array.shape[1:] + (1,) * (len(array.shape) + 1 == spec.shape.rank)
            if not spec.shape[1:].is_compatible_with(grey) or not array.shape:
                raise QatError(
                    f"{self._path} has shape {array.shape}, but the input {spec.name!r} needs "
                    f"samples of shape {spec.shape[1:]} along the first axis"
                )
            if array.dtype == np.uint8 and (len(sources) == 1 or spec.shape.rank == 4):
                self._require_scale(spec)
        lengths = {one.shape[:1] for one in (*sources, *([stored[label]] if label else []))}
        if len(lengths) > 1 or not sources[0].shape[0]:
            raise QatError(f"the arrays in {self._path} are empty or differ in length: {lengths}")
        chosen = list(self._choose(sources[0].shape[0], samples))
        pictures = [
            spec.name for spec in self._specs if spec.shape.rank == 4 and spec.dtype.is_floating
        ]
        kinds = {stored[name].dtype == np.uint8 for name in pictures if name in stored}
        if self._how.states_scale and len(names) > 1 and len(kinds) != 1:
            raise QatError(
                "cannot tell which inputs --mean and --std are for; save preprocessed arrays"
            )
        if label:
            self.labels = np.array(list(stored[label].rows(chosen)))
        self._read = lambda: zip(*(source.rows(chosen) for source in sources), strict=True)

    def _prepared(self, batch: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        batch = batch[..., None] if batch.ndim < spec.shape.rank else batch
        axis, how = 1 if _is_channels_first(spec) else -1, self._how
        is_picture = len(self._specs) == 1 or (spec.shape.rank == 4 and spec.dtype.is_floating)
        batch = np.moveaxis(batch, axis, -1)
        if how.bgr and is_picture and batch.shape[-1] == 3:
            batch = batch[..., ::-1]
        if how.states_scale and is_picture:
            mean = np.array(0 if how.mean is None else how.mean, np.float32)
            std = np.array(1 if how.std is None else how.std, np.float32)
            if not {np.size(mean), np.size(std)} <= {1, batch.shape[-1]}:
                raise QatError(f"give --mean and --std one number, or {batch.shape[-1]}")
            batch = (batch - mean) / std
        result = np.ascontiguousarray(np.moveaxis(batch, -1, axis), spec.dtype.as_numpy_dtype)
        if not spec.dtype.is_floating and not np.array_equal(result, np.moveaxis(batch, -1, axis)):
            raise QatError(
                f"the input {spec.name!r} takes {spec.dtype.name}, which the data is not"
            )
        return result

    @property
    def batch_size(self) -> int:
        sizes = [spec.shape[1:].num_elements() for spec in self._specs]
        fitting = 1 if None in sizes else _VALUES_PER_BATCH // sum(sizes)
        return self._specs[0].shape[0] or min(max(fitting, 1), _LARGEST_BATCH)

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        """Where the model's batch size is fixed, the last batch repeats samples to fill up."""
        samples = self._read()
        while some := list(itertools.islice(samples, self.batch_size)):
            size = self._specs[0].shape[0] or len(some)
            columns = zip(*(some * size)[:size], strict=True)
            yield [
                self._prepared(np.stack(c), s) for c, s in zip(columns, self._specs, strict=True)
            ]
