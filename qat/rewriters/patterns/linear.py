"""Convolutions and dense layers, with the bias, batch norm and ReLU that follow them."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from qat.kernels.interface import BatchNorm, Convolution, Layer
from qat.rewriters.dataflow import SHAPE_OPS, Dataflow, constant, producers, reachable
from qat.rewriters.match import Match, Refused, require
from qat.rewriters.patterns import batch_norm
from qat.rewriters.patterns.activations import with_relu
from qat.rewriters.patterns.operands import (
    ADD,
    other_operand,
    past_identities,
    require_channels_last,
)


@dataclass(frozen=True, eq=False)
class Linear:
    convolution: Convolution
    kernel: tf.Tensor  # None for a batch norm on its own, which gets a 1x1 kernel of ones.
    convolved: tf.Tensor  # The value before the bias.
    bias: tf.Tensor | None = None
    normalization: batch_norm.Normalization | None = None

    def tensors(self) -> dict[str, tf.Tensor]:
        """The parameters that it has, by name."""
        found = {"kernel": self.kernel, "bias": self.bias}
        if norm := self.normalization:
            vectors = (norm.gamma, norm.beta, norm.mean.moving, norm.variance.moving)
            found.update(zip(BatchNorm._fields, vectors, strict=True))
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def layer(self, values: dict[str, tf.Tensor]) -> Layer:
        """The fused op's arguments, given `tensors()` or their values."""
        bias = values.get("bias")
        if bias is not None and bias.shape.rank != 1:
            bias = tf.reshape(bias, [-1])
        kernel = (
            values["kernel"] if "kernel" in values else tf.ones([1, 1, self.convolved.shape[-1], 1])
        )
        layer = Layer(self.convolution, kernel, bias)
        if not (norm := self.normalization):
            return layer
        mean, variance = values["moving_mean"], values["moving_variance"]
        gamma = values["gamma"] if "gamma" in values else tf.ones(mean.shape)
        beta = values["beta"] if "beta" in values else tf.zeros(mean.shape)
        return replace(
            layer,
            batch_norm=BatchNorm(gamma, beta, mean, variance),
            epsilon=float(np.float32(norm.epsilon)),
            unbiased_variance=norm.unbiased_variance,
        )


def _with_bias(match: Match, flow: Dataflow) -> Match:
    ahead = past_identities(match, flow)
    op = flow.sole_consumer(ahead.output, "BiasAdd", *ADD)
    if op is None or (op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC"):
        return match
    bias, shape = other_operand(op, ahead.output), ahead.output.shape
    per_channel = bias.shape.rank and bias.shape.num_elements() == bias.shape[-1] == shape[-1]
    if not (flow.is_parameter(bias) and per_channel and bias.shape.rank <= shape.rank):
        return match
    return ahead.extended(op, detail=replace(match.detail, bias=bias))


def _with_batch_norm(match: Match, flow: Dataflow) -> Match:
    ahead = past_identities(match, flow)
    found = batch_norm.find(ahead.output, flow)
    if found is None:
        return match
    detail = replace(match.detail, normalization=found)
    return ahead.extended(*found.ops, kind="batch_norm", detail=detail)


def _chain(
    kind: str, ops: tuple[tf.Operation, ...], kernel: tf.Tensor, how: Convolution, flow: Dataflow
) -> Match:
    require(flow.is_parameter(kernel), "its kernel is not a weight")
    require(kernel.shape.is_fully_defined(), "its kernel's shape is not known")
    match = Match(kind, (ops[0].inputs[0],), ops, Linear(how, kernel, ops[-1].outputs[0]))
    return with_relu(_with_batch_norm(_with_bias(match, flow), flow), flow)


def _base_paddings(split: tf.Operation, merge: tf.Operation) -> np.ndarray:
    """The padding of a dilated convolution, without what only fills up the last block."""
    paddings, crops = constant(split.inputs[2]), constant(merge.inputs[2])
    if paddings is not None and crops is not None:
        return paddings - crops
    # For an unknown image size, TensorFlow computes both from the one constant of this shape.
    behind = reachable(
        [split.inputs[2].op], lambda op: () if op.type in SHAPE_OPS else producers(op)
    )
    found = [op for op in behind if op.type == "Const" and op.outputs[0].shape == [2, 2]]
    require(len(found) == 1, "its padding is computed in an unknown way")
    return np.asarray(constant(found[0].outputs[0]))


def _geometry(op: tf.Operation) -> tuple[str, Convolution]:
    require_channels_last(op)
    depthwise, explicit = op.type != "Conv2D", op.get_attr("explicit_paddings")
    return "depthwise_conv" if depthwise else "conv", Convolution(
        depthwise,
        strides=tuple(op.get_attr("strides")[1:3]),
        dilations=tuple(op.get_attr("dilations")[1:3]),
        same_padding=op.get_attr("padding") == b"SAME",
        paddings=tuple(explicit[2:6]) or (0, 0, 0, 0),
    )


def convolution(op: tf.Operation, flow: Dataflow) -> Match:
    kind, geometry = _geometry(op)
    return _chain(kind, (op,), op.inputs[1], geometry, flow)


def dilated_convolution(split: tf.Operation, flow: Dataflow) -> Match | None:
    """SpaceToBatchND > convolution > BatchToSpaceND, which is how TensorFlow dilates."""
    op = flow.sole_consumer(split.outputs[0], "Conv2D", "DepthwiseConv2dNative")
    merge = op and flow.sole_consumer(op.outputs[0], "BatchToSpaceND")
    rates = constant(split.inputs[1])
    if not merge or rates is None or len(rates) != 2:
        return None
    kind, plain = _geometry(op)
    if plain != Convolution(plain.depthwise) or not np.array_equal(
        rates, constant(merge.inputs[1])
    ):
        return None
    kernel, paddings = op.inputs[1], _base_paddings(split, merge)
    require(kernel.shape.is_fully_defined() and paddings.min() >= 0, "it crops its output")
    reach = (np.array(kernel.shape[:2]) - 1) * rates
    geometry = replace(plain, dilations=tuple(rates.tolist()))
    if np.array_equal(paddings, np.stack([reach // 2, reach - reach // 2], 1)):
        geometry = replace(geometry, same_padding=True)
    else:
        geometry = replace(geometry, paddings=tuple(paddings.reshape(-1).tolist()))
    return _chain(kind, (split, op, merge), kernel, geometry, flow)


def lone_batch_norm(op: tf.Operation, flow: Dataflow) -> Match | None:
    """Its first op could be of almost any type. The detail is None where it stays in place."""
    for x in filter(flow.is_activation, op.inputs):
        for found in batch_norm.all_on(x, flow):
            if op in found.ops and x.dtype == tf.float32:
                detail = None
                if isinstance(found, batch_norm.Normalization):
                    if x.shape.rank != 4 and x.shape.as_list().count(None) > 1:
                        return None
                    detail = Linear(Convolution(depthwise=True), None, x, normalization=found)
                return with_relu(Match("batch_norm", (x,), found.ops, detail), flow)
    return None


def _require_plain_product(op: tf.Operation) -> None:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    if any(map(op.get_attr, flags)) or op.inputs[1].shape.rank != 2:
        raise Refused("its kernel is transposed or not a matrix")


def dense(op: tf.Operation, flow: Dataflow) -> Match:
    require(flow.is_parameter(op.inputs[1]), "its second operand is not a weight")
    _require_plain_product(op)
    return _chain("dense", (op,), op.inputs[1], Convolution(), flow)


def tensordot(first: tf.Operation, flow: Dataflow) -> Match | None:
    """[Transpose >] Reshape > MatMul > Reshape, which is Keras's dense layer above rank 2."""
    x, ops = first.inputs[0], [first]
    if first.type == "Transpose":
        if not np.array_equal(constant(first.inputs[1]), range(x.shape.rank)):
            return None
        ops.append(flow.sole_consumer(first.outputs[0], "Reshape"))
    for expected in ("MatMul", "Reshape"):
        ops.append(ops[-1] and flow.sole_consumer(ops[-1].outputs[0], expected))
    if not ops[-1] or not ops[-2].name.endswith("/MatMul") or "Tensordot" not in ops[-2].name:
        return None
    kernel = ops[-2].inputs[1]
    if not flow.is_parameter(kernel) or x.shape[-1] != kernel.shape[0]:
        return None
    if ops[-1].outputs[0].shape.as_list() != [*x.shape[:-1], kernel.shape[1]]:
        return None
    _require_plain_product(ops[-2])
    return _chain("dense", tuple(ops), kernel, Convolution(), flow)
