"""Convolutions, and embeddings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from qat.kernels.interface import Convolution
from qat.rewriters.dataflow import SHAPE_OPS, Dataflow, constant, producers, reachable
from qat.rewriters.match import Match, require
from qat.rewriters.patterns.epilogue import Linear, with_epilogue
from qat.rewriters.patterns.operands import channels_last, spatial
from qat.rewriters.views import Reshaping, Transposition, sizes_of

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


def weighted(match: Match, flow: Dataflow) -> Match:
    """Completes a match whose last op gives the convolved value."""
    linear = replace(match.detail, convolved=match.output, to_convolved=match.after)
    return with_epilogue(replace(match, detail=linear), flow)


def _bare(op: tf.Operation, flow: Dataflow) -> Match:
    transposed, depthwise = op.type == "Conv2DBackpropInput", op.type == "DepthwiseConv2dNative"
    x, kernel = op.inputs[2 if transposed else 0], op.inputs[1]
    require(flow.is_parameter(kernel), "its kernel is not a weight")
    require(kernel.shape.is_fully_defined(), "its kernel's shape is not known")
    explicit = np.reshape(op.get_attr("explicit_paddings") or [0] * 8, [4, 2]).tolist()
    top, left = spatial(op, explicit)
    geometry = Convolution(
        depthwise,
        strides=spatial(op, op.get_attr("strides")),
        dilations=spatial(op, op.get_attr("dilations")),
        same_padding=op.get_attr("padding") == b"SAME",
        paddings=(*top, *left),
    )
    channels = kernel.shape[2 if transposed else 3] * (kernel.shape[2] if depthwise else 1)
    kind = "transposed_conv" if transposed else "depthwise_conv" if depthwise else "conv"
    return channels_last(Match(kind, (x,), (op,), Linear(geometry, kernel, channels)), op)


def convolution(op: tf.Operation, flow: Dataflow) -> Match:
    return weighted(_bare(op, flow), flow)


def transposed_convolution(op: tf.Operation, flow: Dataflow) -> Match:
    match = _bare(op, flow)
    geometry, kernel = match.detail.convolution, match.detail.kernel
    plain = geometry.dilations == (1, 1) and not any(geometry.paddings)
    require(plain, "LiteRT's transposed convolution has no dilation or explicit padding")
    require(
        spatial(op, sizes_of(match.inputs[0]), channels=True) == kernel.shape[3], "it has groups"
    )
    require(op.inputs[0].shape == [4], "its output's shape is not given in full")
    linear = replace(
        match.detail,
        convolution=replace(geometry, transposed=True),
        kernel_view=(Transposition((0, 1, 3, 2)),),
        output_shape=op.inputs[0],
    )
    return weighted(replace(match, detail=linear), flow)


def _base_paddings(split: tf.Operation, merge: tf.Operation, axes: int) -> np.ndarray:
    """The padding of a dilated convolution, without what only fills up the last block."""
    paddings, crops = constant(split.inputs[2]), constant(merge.inputs[2])
    if paddings is not None and crops is not None:
        return paddings - crops
    # For an unknown image size, TensorFlow computes both from the one constant of this shape.
    behind = reachable(
        [split.inputs[2].op], lambda op: () if op.type in SHAPE_OPS else producers(op)
    )
    found = [op for op in behind if op.type == "Const" and op.outputs[0].shape == [axes, 2]]
    require(len(found) == 1, "its padding is computed in an unknown way")
    return np.asarray(constant(found[0].outputs[0]))


def dilated_convolution(split: tf.Operation, flow: Dataflow) -> Match | None:
    """SpaceToBatchND > convolution > BatchToSpaceND, which is how TensorFlow dilates."""
    x, rates = split.inputs[0], constant(split.inputs[1])
    in_one_dimension = x.shape.rank == 3
    inner = [("ExpandDims",), CONVOLUTIONS, ("Squeeze",)] if in_one_dimension else [CONVOLUTIONS]
    ops = [split]
    for types in (*inner, ("BatchToSpaceND",)):
        ops.append(ops[-1] and flow.sole_consumer(ops[-1].outputs[0], *types))
    if not ops[-1] or rates is None or not np.array_equal(rates, constant(ops[-1].inputs[1])):
        return None
    match = _bare(ops[1 + in_one_dimension], flow)
    plain, kernel = match.detail.convolution, match.detail.kernel
    if plain != Convolution(plain.depthwise) or len(rates) < x.shape.rank - 2:
        return None
    paddings = _base_paddings(split, ops[-1], len(rates))
    require(paddings.min() >= 0, "it crops its output")
    rates, paddings = rates[2 - x.shape.rank :], paddings[2 - x.shape.rank :]  # Not the channels'.
    match = replace(match, inputs=(x,), ops=tuple(ops))
    if in_one_dimension:
        if match.after or kernel.shape[0] != 1:
            return None
        rates, paddings = np.array([1, *rates]), np.vstack([[0, 0], paddings])
        image, result = ((t.shape[0], 1, *t.shape[1:]) for t in (x, match.output))
        after = (Reshaping(sizes_of(match.output)),)
        match = replace(match, before=((Reshaping(image),),), after=after, sizes=result)
    elif match.after:
        match = replace(match, sizes=match.before[0][0].sizes(sizes_of(match.output)))
    reach = (np.array(kernel.shape[:2]) - 1) * rates
    geometry = replace(plain, dilations=tuple(rates.tolist()))
    if np.array_equal(paddings, np.stack([reach // 2, reach - reach // 2], 1)):
        geometry = replace(geometry, same_padding=True)
    else:
        geometry = replace(geometry, paddings=tuple(paddings.reshape(-1).tolist()))
    return weighted(replace(match, detail=replace(match.detail, convolution=geometry)), flow)


class Embedding(NamedTuple):
    kernel: tf.Tensor  # The table, or its variable's handle.
    indices: tf.Tensor


def embedding(op: tf.Operation, flow: Dataflow) -> Match | None:
    table, indices = op.inputs[:2]
    if op.type == "GatherV2" and not (flow.is_parameter(table) and constant(op.inputs[2]) == 0):
        return None
    require(op.get_attr("batch_dims") == 0, "it gathers from a batch of tables")
    return Match("embedding", (), (op,), Embedding(table, indices))
