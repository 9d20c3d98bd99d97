"""Makes the tensors that a TF1 script already holds give the quantized values.

A tensor cannot be moved to another op, so its own op is turned into one that passes a value
through. Nothing in the rewritten graph reads it any more, so it only runs when the script asks.
"""

import math
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.rewriters.editing import redirect
from qat.rewriters.patterns.batch_norm import FUSED
from qat.rewriters.patterns.operands import ADD

_NEUTRAL = {
    **{name: [0.0] for name in (*ADD, "Sub")},
    "Mul": [1.0],
    "RealDiv": [1.0],
    "Minimum": [math.inf],
    "Maximum": [-math.inf],
    "ClipByValue": [-math.inf, math.inf],
}
_ONES = {"list": {"i": [1, 1, 1, 1]}}
_POINTWISE = {"strides": _ONES, "padding": {"s": b"VALID"}}
_CONVOLUTION = {**_POINTWISE, "dilations": _ONES, "explicit_paddings": {"list": {}}}


def _neutral_form(
    op: tf.Operation, channels: int | None
) -> tuple[list[Any], dict[str, Any]] | None:
    """The other inputs and the attributes with which the op returns its first input."""
    if op.type in ("Identity", "Relu", "Relu6"):
        return [], {}
    if op.type == "Reshape":
        return [op.inputs[1]], {}
    if op.type in _NEUTRAL:
        return _NEUTRAL[op.type], {}
    if channels is None and op.type not in ("BatchToSpaceND", "AvgPool", "Mean", "ResizeBilinear"):
        return None
    if op.type == "BiasAdd":
        return [tf.zeros(channels)], {}
    if op.type in FUSED:
        ones, zeros = tf.ones(channels), tf.zeros(channels)
        return [ones, zeros, zeros, ones], {"is_training": {"b": False}, "epsilon": {"f": 0}}
    if op.type == "Conv2D":
        return [tf.eye(channels, batch_shape=[1, 1])], _CONVOLUTION
    if op.type == "DepthwiseConv2dNative":
        return [tf.ones([1, 1, channels, 1])], _CONVOLUTION
    if op.type in ("MatMul", "BatchMatMulV2"):
        return [tf.eye(channels)], {"transpose_a" if op.type == "MatMul" else "adj_x": {"b": False}}
    if op.type == "BatchToSpaceND":
        return [[1] * (axes := op.inputs[1].shape[0]), [[0, 0]] * axes], {}
    if op.type == "AvgPool":
        return [], {**_POINTWISE, "ksize": _ONES}
    if op.type == "Mean":
        return [tf.zeros([0], op.inputs[1].dtype)], {}
    if op.type == "ResizeBilinear":
        return [op.inputs[1]], {}
    return None


def _set_input(op: tf.Operation, index: int, value: Any) -> None:
    tensor = tf.convert_to_tensor(value)
    if not op.inputs[index].shape.is_compatible_with(tensor.shape):  # TensorFlow would refuse it.
        tensor = tf.compat.v1.placeholder_with_default(tensor, None)
    tf_private.repoint(op, index, tensor)


def pass_through(held: tf.Tensor, value: tf.Tensor, needed_by: list[tf.Operation]) -> None:
    """`needed_by` are readers that still need what the op computes; they get a copy of it.

    An op whose value is already on its grid stays as it is, and so does a softmax or sigmoid.
    """
    op = held.op
    is_channels_first = "data_format" in op.node_def.attr and op.get_attr("data_format") == b"NCHW"
    form = _neutral_form(op, held.shape[1 if is_channels_first else -1] if held.shape.rank else 1)
    if form is None:
        return
    if needed_by:
        copy = op.graph.create_op(op.type, list(op.inputs), attrs=dict(op.node_def.attr))
        redirect(needed_by, held, copy.outputs[0])
    inputs, attributes = form
    for name, setting in attributes.items():
        tf_private.set_attribute(op, name, **setting)
    for index, tensor in enumerate([value, *inputs]):
        _set_input(op, index, tensor)
