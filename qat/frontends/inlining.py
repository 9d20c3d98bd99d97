"""Puts the ops of nested tf.functions into the graph being traced, where patterns can see them."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf

from qat import tf_private

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_STALE_ATTRIBUTES = ("_class", "_output_shapes")
_lock = threading.Lock()
_settings_before: list[bool] = []


def _copied(body: tf.Graph, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Control edges are left to the outer function, which orders all stateful ops anew."""
    graph = tf.compat.v1.get_default_graph()
    copies = {old.name: new for old, new in zip(body.inputs, arguments, strict=True)}
    for op in body.get_operations():
        if op.type == "NoOp" or (op.outputs and op.outputs[0].name in copies):
            continue
        inputs = [copies[tensor.name] for tensor in op.inputs]
        if op.type in _CALLS and (inner := tf_private.body_to_inline(op)):
            outputs = _copied(inner, inputs)
        else:
            if any(
                value.HasField("func") or value.list.func for value in op.node_def.attr.values()
            ):
                tf_private.share_functions(body, graph)
            attributes = {k: v for k, v in op.node_def.attr.items() if k not in _STALE_ATTRIBUTES}
            types = [output.dtype for output in op.outputs]
            outputs = graph.create_op(
                op.type, inputs, types, name=op.name, attrs=attributes
            ).outputs
        for old, new in zip(op.outputs, outputs, strict=True):
            if new.shape.is_compatible_with(old.shape) and tf.is_symbolic_tensor(new):
                new.set_shape(old.shape)
            copies[old.name] = new
    return [copies[tensor.name] for tensor in body.outputs]


@contextlib.contextmanager
def functions_inlined(inlined: bool) -> Iterator[None]:
    """A function with Python source runs again. One without, as from a SavedModel, is copied."""
    with _lock:  # Replicas trace in threads that overlap, and the setting is global.
        _settings_before.append(tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(inlined)
    try:
        with tf_private.concrete_calls_replaced(_copied if inlined else None):
            yield
    finally:
        with _lock:
            tf.config.run_functions_eagerly(_settings_before.pop())
