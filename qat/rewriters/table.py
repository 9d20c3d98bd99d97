"""The op table: every kind of layer that is quantized, and how LiteRT treats its output."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from qat import tf_private
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, Refused
from qat.rewriters.patterns import activations, arithmetic, layout, linear, pooling, resizing
from qat.rewriters.patterns.operands import ADD

Pattern = Callable[[tf.Operation, Dataflow], Match | None]


class Scale(enum.Enum):
    OWN = "its own"
    SHARED = "the same as its inputs'"
    FIXED = "fixed"


@dataclass(frozen=True)
class Kind:
    scale: Scale
    patterns: Mapping[str, Pattern]  # By the type of the pattern's first op.
    weighted: bool = False
    fixed_grid: tuple[float, int] | None = None  # Scale and zero point, for the codes 0 to 255.


def _on(pattern: Pattern, *types: str) -> dict[str, Pattern]:
    return dict.fromkeys(types, pattern)


_DILATED = _on(linear.dilated_convolution, "SpaceToBatchND")
_DENSE = _on(linear.dense, "MatMul", "BatchMatMulV2") | _on(
    linear.tensordot, "Transpose", "Reshape"
)
_PROBABILITY = (1 / 256, 0)

# Where two patterns start at the same type of op, the earlier one is tried first.
KINDS = {
    "conv": Kind(Scale.OWN, _on(linear.convolution, "Conv2D") | _DILATED, weighted=True),
    "depthwise_conv": Kind(
        Scale.OWN, _on(linear.convolution, "DepthwiseConv2dNative") | _DILATED, weighted=True
    ),
    "dense": Kind(Scale.OWN, _DENSE, weighted=True),
    "batch_norm": Kind(Scale.OWN, {}),  # See _match.
    "add": Kind(Scale.OWN, _on(arithmetic.add, *ADD)),
    "relu": Kind(Scale.OWN, _on(activations.relu, "Relu", "Relu6")),
    "softmax": Kind(Scale.FIXED, _on(activations.softmax, "Softmax"), fixed_grid=_PROBABILITY),
    "sigmoid": Kind(Scale.FIXED, _on(activations.sigmoid, "Sigmoid"), fixed_grid=_PROBABILITY),
    "mean": Kind(Scale.OWN, _on(pooling.reduction, "Mean")),
    "max": Kind(Scale.SHARED, _on(pooling.reduction, "Max")),
    "max_pool": Kind(Scale.SHARED, _on(pooling.pool, "MaxPool")),
    "average_pool": Kind(Scale.SHARED, _on(pooling.pool, "AvgPool")),
    "resize_bilinear": Kind(Scale.SHARED, _on(resizing.resize, "ResizeBilinear")),
    "resize_nearest": Kind(
        Scale.SHARED, _on(resizing.resize, "ResizeNearestNeighbor") | _on(resizing.stacked, "Pack")
    ),
    "concat": Kind(Scale.SHARED, _on(layout.concat, "ConcatV2")),
    "pad": Kind(Scale.SHARED, _on(layout.pad, "Pad", "PadV2")),
    "reshape": Kind(Scale.SHARED, _on(layout.reshape, "Reshape", "Squeeze", "ExpandDims")),
    "dropout": Kind(Scale.SHARED, _on(layout.dropout, "Mul", "RealDiv")),
    "identity": Kind(Scale.SHARED, _on(layout.identity, "Identity")),
}


def _match(op: tf.Operation, flow: Dataflow) -> Match:
    in_control_flow = op.type != "Switch" and tf_private.in_control_flow(op)
    if not in_control_flow and (match := linear.lone_batch_norm(op, flow)):
        return match
    patterns = [kind.patterns[op.type] for kind in KINDS.values() if op.type in kind.patterns]
    if patterns and op.outputs[0].dtype != tf.float32:
        raise Refused(f"it computes in {op.outputs[0].dtype.name}")
    if patterns and any(tensor.shape.rank is None for tensor in (op.inputs[0], op.outputs[0])):
        raise Refused("the rank of its input is not known")
    if in_control_flow:
        raise Refused("it is inside a cond or a while loop")
    for pattern in patterns:
        if match := pattern(op, flow):
            return match
    raise Refused("qat has no integer form of this op")


def find_matches(flow: Dataflow) -> tuple[list[Match], dict[tf.Operation, str]]:
    """The matches in the order of their outputs, and why each other op on activations is none."""
    matches: dict[tf.Operation, Match] = {}
    claimed: set[tf.Operation] = set()
    refusals = {}
    for op in flow.ops:
        reads_floats = any(flow.is_activation(t) and t.dtype.is_floating for t in op.inputs)
        if op in claimed or not reads_floats or not any(map(flow.is_activation, op.outputs)):
            continue
        try:
            match = _match(op, flow)
        except Refused as refusal:
            refusals[op] = str(refusal)
        else:
            matches[match.ops[-1]] = match
            claimed.update(match.ops)
    return [matches[op] for op in flow.ops if op in matches], refusals
