"""Ops that move values without changing them."""

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, require, single
from qat.rewriters.patterns.operands import required_constant, split_operands


def identity(op: tf.Operation, flow: Dataflow) -> Match:
    return single("identity", op)


def reshape(op: tf.Operation, flow: Dataflow) -> Match:
    return single("reshape", op)


def pad(op: tf.Operation, flow: Dataflow) -> Match:
    require(op.type == "Pad" or constant(op.inputs[2]) == 0, "it pads with another value than 0")
    return single("pad", op, required_constant(op.inputs[1], "padding"))


def concat(op: tf.Operation, flow: Dataflow) -> Match:
    *parts, axis = op.inputs
    require(all(map(flow.is_activation, parts)), "one part is not an activation")
    return Match("concat", tuple(parts), (op,), int(required_constant(axis, "axis")))


def dropout(op: tf.Operation, flow: Dataflow) -> Match | None:
    """select(mask, x * gain, 0) leaves x on its grid, stretched by the gain: the detail."""
    x, factor = split_operands(op, flow.is_activation) or op.inputs
    select, value = flow.sole_consumer(op.outputs[0], "SelectV2"), constant(factor)
    if select is None or value is None or value.size != 1 or not value > 0:
        return None
    mask, kept, dropped = select.inputs
    if flow.is_activation(mask) or kept is not op.outputs[0] or constant(dropped) != 0:
        return None
    if op.type == "RealDiv" and x is not op.inputs[0]:
        return None
    return Match("dropout", (x,), (op, select), value.item() ** (1 if op.type == "Mul" else -1))
