"""Names and specs for a model's inputs and outputs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_ANY_SIZE = 64


def _named(nest: Any, defaults: Sequence[str], stem: str) -> list[str]:
    """A name for each leaf: its dictionary key, the layer's name, or a number."""
    count = len(tf.nest.flatten(nest))
    if isinstance(nest, dict) and len(nest) == count:
        return [str(key) for key in sorted(nest)]
    if len(set(defaults)) == len(defaults) == count:
        return list(defaults)
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def named_outputs(outputs: Any, defaults: Sequence[str] = ()) -> dict[str, tf.Tensor]:
    pairs = zip(_named(outputs, defaults, "output"), tf.nest.flatten(outputs), strict=True)
    return {name: leaf for name, leaf in pairs if tf.is_tensor(leaf)}


def input_specs(structure: Any, is_example: bool = True) -> Any:
    """Named TensorSpecs. An example is a batch, whose size stays open, or its specs."""
    leaves = tf.nest.flatten(structure)
    given = [getattr(leaf, "name", None) for leaf in leaves]
    names = _named(structure, [name for name in given if name], "input")
    specs = []
    for leaf, name in zip(leaves, names, strict=True):
        shape, dtype = list(leaf.shape), tf.as_dtype(leaf.dtype)
        if is_example and not isinstance(leaf, tf.TensorSpec):
            shape[:1] = [None] * bool(shape)
            dtype = tf.float32 if dtype == tf.float64 else dtype
        specs.append(tf.TensorSpec(shape, dtype, name))
    return tf.nest.pack_sequence_as(structure, specs)


def zeros_for(specs: Any) -> Any:
    def zeros(spec: tf.TensorSpec) -> tf.Tensor:
        sizes = [size or (_ANY_SIZE if axis else 1) for axis, size in enumerate(spec.shape)]
        return tf.zeros(sizes, spec.dtype)

    return tf.nest.map_structure(zeros, specs)


def as_arguments(specs: Any, inputs: Sequence[tf.Tensor]) -> tuple[Any, ...]:
    """For a function, a tuple is its positional arguments. Anything else is its one argument."""
    packed = tf.nest.pack_sequence_as(specs, list(inputs))
    return packed if isinstance(packed, tuple) else (packed,)
