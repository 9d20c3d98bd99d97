"""Ops that move values without changing them."""

from itertools import accumulate
from typing import NamedTuple

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, require, single
from qat.rewriters.patterns.operands import channels_last, required_constant, split_operands
from qat.rewriters.views import Move, Reshaping, Transposition, sizes_of

MOVES = ("Transpose", "Reshape", "Squeeze", "ExpandDims")
_LARGEST_RANK = 5  # Of LiteRT's slices and pads.


class Piece(NamedTuple):
    axis: int
    begin: int
    end: int
    drops_axis: bool


def identity(op: tf.Operation, flow: Dataflow) -> Match:
    require(op.inputs[0].dtype == tf.float32, f"it casts from {op.inputs[0].dtype.name}")
    # These two do something of their own, so they stay in place.
    return single("identity", op, op.type in ("StopGradient", "EnsureShape") or None)


def move_of(op: tf.Operation) -> Move | None:
    """None if it takes a shape or an order that is computed at run time."""
    if op.outputs[0].shape.rank is None:
        return None
    if op.type == "Transpose":
        order = constant(op.inputs[1])
        return None if order is None else Transposition(tuple((order % len(order)).tolist()))
    sizes = sizes_of(op.outputs[0])
    return Reshaping(sizes) if op.type != "Reshape" or sizes.count(None) <= 1 else None


def reshape(op: tf.Operation, flow: Dataflow) -> Match:
    return single("reshape", op, move_of(op))


def transpose(op: tf.Operation, flow: Dataflow) -> Match:
    require(move := move_of(op), "its order of axes is not a constant")
    return single("transpose", op, move)


def pad(op: tf.Operation, flow: Dataflow) -> Match:
    require(op.type != "PadV2" or constant(op.inputs[2]) == 0, "it pads with another value than 0")
    require(op.inputs[0].shape.rank <= _LARGEST_RANK, "its rank is too high for LiteRT")
    paddings = constant(op.inputs[1])
    return single("mirror_pad" if op.type == "MirrorPad" else "pad", op, paddings)


def concat(op: tf.Operation, flow: Dataflow) -> Match:
    if op.type == "Pack":
        return Match("stack", tuple(op.inputs), (op,), op.get_attr("axis"))
    *parts, axis = op.inputs
    return Match("concat", tuple(parts), (op,), int(required_constant(axis, "axis")))


def sliced(op: tf.Operation, flow: Dataflow) -> Match:
    ranks = (tensor.shape.rank for tensor in (op.inputs[0], op.outputs[0]))
    require(max(ranks) <= _LARGEST_RANK, "its rank is too high for LiteRT")
    return single("slice", op)


def split(op: tf.Operation, flow: Dataflow) -> list[Match]:
    x = op.inputs[1 if op.type == "Split" else 0]
    given = (
        op.get_attr("axis") if op.type == "Unpack" else op.inputs[0 if op.type == "Split" else 2]
    )
    axis = int(given if op.type == "Unpack" else required_constant(given, "axis")) % x.shape.rank
    sizes = [1 if op.type == "Unpack" else output.shape[axis] for output in op.outputs]
    require(None not in sizes and x.shape.rank <= _LARGEST_RANK, "its parts' sizes are not known")
    return [
        Match(
            "split", (x,), (op,), Piece(axis, end - size, end, op.type == "Unpack"), result=output
        )
        for output, size, end in zip(op.outputs, sizes, accumulate(sizes), strict=True)
        if flow.consumers(output) or flow.is_output(output)
    ]


def gather(op: tf.Operation, flow: Dataflow) -> Match:
    required_constant(op.inputs[2], "axis")
    return single("gather", op)


def tile(op: tf.Operation, flow: Dataflow) -> Match:
    return single("tile", op)


def shuffle_pixels(op: tf.Operation, flow: Dataflow) -> Match:
    kind = "depth_to_space" if op.type == "DepthToSpace" else "space_to_depth"
    return channels_last(single(kind, op, op.get_attr("block_size")), op)


def dropout(op: tf.Operation, flow: Dataflow) -> Match | None:
    """select(mask, x * gain, 0) leaves x on its grid, stretched by the gain: the detail."""
    x, factor = split_operands(op, flow.is_activation) or op.inputs
    select, value = flow.sole_consumer(op.outputs[0], "SelectV2"), constant(factor)
    if select is None or value is None or value.size != 1 or not value > 0:
        return None
    mask, kept, dropped = select.inputs
    if not flow.is_noise(mask) or kept is not op.outputs[0] or constant(dropped) != 0:
        return None
    if op.type == "RealDiv" and x is not op.inputs[0]:
        return None
    return Match("dropout", (x,), (op, select), value.item() ** (1 if op.type == "Mul" else -1))
