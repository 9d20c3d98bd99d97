"""Lets all layers call one traced copy of a piece of arithmetic, compiled by XLA if wanted.

A staged function takes hashable settings, which are part of the trace, and then nests of tensors.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf


def _any_size(leaf: Any) -> Any:
    if leaf is None:
        return None
    return tf.TensorSpec([None] * leaf.shape.rank, leaf.dtype.base_dtype)


def _own_size(leaf: Any) -> Any:
    return None if leaf is None else tf.TensorSpec(leaf.shape, leaf.dtype.base_dtype)


def _function(
    function: Callable[..., Any], settings: Hashable, compiled: bool, shared: bool = True
) -> Any:
    def bound(*tensors: Any) -> Any:
        return function(settings, *tensors)

    bound.__name__ = f"qat_{function.__name__.strip('_')}"
    # Inlined at every layer, it would take TensorFlow's optimizer longer than all the rest.
    attributes = {"_noinline": True} if shared and not compiled else None
    return tf.function(
        bound, autograph=False, jit_compile=compiled or None, experimental_attributes=attributes
    )


_shared_function = functools.lru_cache(1024)(_function)


def _as_tensors(arguments: Any) -> Any:
    """This also reads a TF1 ref variable, which a function cannot take."""

    def read(leaf: Any) -> Any:
        if leaf is None:
            return None
        tensor = tf.convert_to_tensor(leaf)
        return tensor if tensor.dtype == tensor.dtype.base_dtype else tf.identity(tensor)

    return tf.nest.map_structure(read, arguments)


def staged(
    function: Callable[..., Any],
    settings: Hashable,
    *arguments: Any,
    compiled: bool = False,
    any_size: bool = True,
) -> Any:
    """With `any_size`, one trace serves all shapes of a rank, and the results lose their shapes."""
    arguments = _as_tensors(arguments)
    specs = tf.nest.map_structure(_any_size if any_size else _own_size, arguments)
    return _shared_function(function, settings, compiled).get_concrete_function(*specs)(*arguments)


class Imported:
    """Like `staged`, for one TF1 graph that will be frozen.

    TensorFlow adds shapes to a function that it has traced, and the freezing scripts then fail on
    importing that version into the same graph. It leaves an imported function alone.
    """

    def __init__(self) -> None:
        self._function = functools.cache(_function)
        self._defined: set[str] = set()

    def __call__(self, function: Callable[..., Any], settings: Hashable, *arguments: Any) -> Any:
        arguments = _as_tensors(arguments)
        specs = tf.nest.map_structure(_any_size, arguments)
        concrete = self._function(function, settings, False, shared=False).get_concrete_function(
            *specs
        )
        if concrete.name not in self._defined:
            library = {"function": [concrete.function_def]}
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=library))
            self._defined.add(concrete.name)
        outputs = tf.raw_ops.PartitionedCall(
            args=list(filter(tf.is_tensor, tf.nest.flatten(arguments))),
            Tout=[output.dtype for output in concrete.outputs],
            f=tf.compat.v1.NameAttrList(name=concrete.name),
        )
        for output, traced_output in zip(outputs, concrete.outputs, strict=True):
            output.set_shape(traced_output.shape)
        results = iter(outputs)
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else next(results), concrete.structured_outputs
        )
