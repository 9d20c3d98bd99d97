"""Lets all layers of a TF1 graph call one copy of a piece of arithmetic."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def _any_size(leaf: Any) -> Any:
    if not tf.is_tensor(leaf):
        return leaf
    return tf.TensorSpec([None] * leaf.shape.rank, leaf.dtype.base_dtype)


def shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traces once for all shapes of a rank. Use the result in one graph only."""
    traced = tf.function(function, autograph=False)
    defined = set()

    def call(*arguments: Any) -> Any:
        concrete = traced.get_concrete_function(*tf.nest.map_structure(_any_size, arguments))
        if concrete.name not in defined:
            # Imported, because TensorFlow adds shapes to a function that it has traced, and the
            # freezing scripts then fail on importing that version into the same graph.
            library = {"function": [concrete.function_def]}
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=library))
            defined.add(concrete.name)
        outputs = tf.raw_ops.PartitionedCall(
            args=list(filter(tf.is_tensor, tf.nest.flatten(arguments))),
            Tout=[output.dtype for output in concrete.outputs],
            f=tf.compat.v1.NameAttrList(name=concrete.name),
        )
        for output, traced_output in zip(outputs, concrete.outputs, strict=True):
            output.set_shape(traced_output.shape)
        return tf.nest.pack_sequence_as(concrete.structured_outputs, outputs)

    return call
