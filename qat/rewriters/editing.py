"""Edits to a graph's edges."""

from collections.abc import Iterable

import tensorflow as tf

from qat import tf_private


def redirect(readers: Iterable[tf.Operation], old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes `readers` read `new` wherever they read `old`."""
    for op in readers:
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                tf_private.repoint(op, index, new)
