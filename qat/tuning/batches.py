"""Turns the forms in which users hold data into batches for a model's inputs."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qat.errors import QatError

BATCH_SIZE = 32


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.Tensor)


def _fits(value: Any, specs: Any) -> bool:
    """Whether `value` is one array for each input, in the inputs' structure."""
    if isinstance(specs, tf.TensorSpec):
        return _is_array(value)
    if isinstance(specs, dict):
        return isinstance(value, dict) and all(_fits(value.get(k), specs[k]) for k in specs)
    sequence = isinstance(value, list | tuple) and len(value) == len(specs)
    return sequence and all(map(_fits, value, specs))


def _flattened(value: Any, specs: Any) -> list[Any]:
    if isinstance(specs, tf.TensorSpec):
        return [value]
    keys = sorted(specs) if isinstance(specs, dict) else range(len(specs))
    return [leaf for key in keys for leaf in _flattened(value[key], specs[key])]


def _inputs_in(batch: Any, specs: Any) -> list[Any] | None:
    """The flat inputs in `x`, `(x, y)` or `(x, y, weights)`, which Keras takes too."""
    flat = tf.nest.flatten(specs)
    layouts = [specs, {spec.name: spec for spec in flat}, *(flat if len(flat) == 1 else [flat])]
    for value in [batch, batch[0]] if isinstance(batch, tuple) and batch else [batch]:
        for layout in layouts:
            if _fits(value, layout):
                names = [spec.name for spec in tf.nest.flatten(layout)]
                by_name = dict(zip(names, _flattened(value, layout), strict=True))
                return [by_name[spec.name] for spec in flat]
    return None


def _checked(array: Any, spec: tf.TensorSpec) -> tf.Tensor:
    if spec.shape.rank == array.ndim + 1 and spec.shape[-1] == 1:
        array = array[..., None]  # Keras adds the channel axis of grey images too.
    if not spec.shape.is_compatible_with(array.shape):
        raise QatError(
            f"a batch has shape {tuple(array.shape)}, but the input {spec.name!r} needs "
            f"{spec.shape}; give whole batches, preprocessed as for training"
        )
    return tf.cast(array, spec.dtype)


def _sliced(arrays: list[Any], specs: Any) -> Iterator[list[Any]]:
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) > 1:
        raise QatError(f"the inputs have different numbers of samples: {sorted(lengths)}")
    size = tf.nest.flatten(specs)[0].shape[0] or BATCH_SIZE
    for start in range(0, lengths.pop(), size):
        yield [array[start : start + size] for array in arrays]


def as_batches(data: Any, specs: Any) -> Iterator[list[tf.Tensor]]:
    """The flat inputs of each batch in an array, a tf.data.Dataset or an iterable of batches."""
    flat = tf.nest.flatten(specs)
    listed = isinstance(data, list) and len(flat) == 1  # A list of batches, not of inputs.
    arrays = None if listed else _inputs_in(data, specs)
    if arrays is None and not isinstance(data, Iterable):
        raise QatError(f"expected an array, a dataset or batches, not {type(data).__name__}")
    if hasattr(data, "on_epoch_end"):  # Keras's data sets have a length, but may never stop.
        data = map(data.__getitem__, range(len(data)))
    for batch in _sliced(arrays, specs) if arrays else (_inputs_in(b, specs) for b in data):
        if batch is None:
            raise QatError(
                f"each batch must hold an array for each input: {[spec.name for spec in flat]}, "
                "alone or as (inputs, labels)"
            )
        yield list(map(_checked, batch, flat))


def first_batch(data: Any, specs: Any) -> list[tf.Tensor]:
    batch = next(as_batches(data, specs), None)
    if batch is None:
        raise QatError("the data is empty")
    return batch


@contextlib.contextmanager
def refusing_shapes(batch: Sequence[Any]) -> Iterator[None]:
    """A model with open sizes finds out only while it runs that it cannot take these."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        lines = [line for line in error.message.splitlines() if line.strip() and "[[" not in line]
        raise QatError(
            f"the model cannot take inputs of shape {[tuple(x.shape) for x in batch]}: "
            f"{lines[-1].strip()[:200]}. Give data of the size that it was made for"
        ) from None
