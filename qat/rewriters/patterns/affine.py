"""Chains of arithmetic with one number per channel, which fold into a gain and an offset.

An inference batch norm that is spelled out is such a chain, and so are rescaling and layer scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, producers, reachable, skip_identities
from qat.rewriters.patterns.operands import ADD, other_operand
from qat.rewriters.views import sizes_of

OP_TYPES = ("BiasAdd", *ADD, "Sub", "Mul", "RealDiv", "Neg")


class Step(NamedTuple):
    action: str  # "Add", "Sub", "Mul" or "RealDiv", with the running value on the left.
    operand: tf.Tensor  # Or a number.


def is_per_channel(operand: tf.Tensor, x: tf.Tensor, axes: Sequence[int]) -> bool:
    """Whether `operand`, broadcast against `x`, is one number or one for each channel."""
    if not operand.shape.is_fully_defined() or operand.shape.rank > x.shape.rank:
        return False
    sizes = (1,) * (x.shape.rank - operand.shape.rank) + sizes_of(operand)
    channels = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    return sizes == channels or operand.shape.num_elements() == 1


def prepares_noise(op: tf.Operation, flow: Dataflow) -> bool:
    """Dropout and its like first scale what they keep. Only training has that op."""
    scales = op.type in ("Mul", "RealDiv") and any(t.shape.num_elements() == 1 for t in op.inputs)
    reader = flow.sole_consumer(op.outputs[0], "Mul", "SelectV2")
    return bool(scales and reader and any(map(flow.is_noise, reader.inputs)))


def steps_of(op: tf.Operation, x: tf.Tensor, axes: Sequence[int], flow: Dataflow) -> list[Step]:
    """What `op` does to `x`, or nothing if it is no such step."""
    if op.type == "Neg":
        return [Step("Mul", -1.0)]
    operand, on_left = other_operand(op, x), op.inputs[0] is x
    if not flow.is_parameter(operand) or prepares_noise(op, flow) or flow.is_huge(op.outputs[0]):
        return []
    if skip_identities(operand).op.type in ("StridedSlice", "Slice") and operand.shape.rank > 1:
        return []  # Some positions' embeddings, which look like a bias if there is only one.
    if op.type == "BiasAdd":
        axis = 1 if op.get_attr("data_format") == b"NCHW" else x.shape.rank - 1
        return [Step("Add", operand)] if on_left and tuple(axes) == (axis,) else []
    if not is_per_channel(operand, x, axes) or (op.type == "RealDiv" and not on_left):
        return []
    if op.type == "Sub" and not on_left:
        return [Step("Mul", -1.0), Step("Add", operand)]
    return [Step("Add" if op.type in ADD else op.type, operand)]


def deviations(steps: Sequence[Step]) -> set[tf.Operation]:
    """The square roots that the steps divide by, as a batch norm does."""
    starts = (step.operand.op for step in steps if tf.is_tensor(step.operand))
    return {op for op in reachable(starts, producers) if op.type in ("Sqrt", "Rsqrt")}


def in_network(op: tf.Operation, steps: Sequence[Step], flow: Dataflow) -> bool:
    operands = (step.operand for step in steps if tf.is_tensor(step.operand))
    return flow.in_network(op) and not any(flow.decodes(op, operand) for operand in operands)


def folded(steps: Sequence[Step], gain: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The gain and offset of `x * gain + offset` followed by the steps, whose operands are flat."""
    for action, operand in steps:
        if action in ("Add", "Sub"):
            offset = offset + operand if action == "Add" else offset - operand
        elif action == "Mul":
            gain, offset = gain * operand, offset * operand
        else:
            gain, offset = gain / operand, offset / operand
    return gain, offset
