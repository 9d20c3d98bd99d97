"""The LiteRT operators that have weights."""

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from qat.grid import INT8_OFFSET, LARGEST_BIAS, weight_grid
from qat.kernels.interface import Bounds
from qat.litert.builder import Op, Quantization, options
from qat.litert.site import Site
from qat.rewriters.match import Match


def fused_bounds(bounds: Bounds) -> Bounds:
    """The part of a clamp that an operator can do itself."""
    return Bounds() if bounds.low else Bounds(0.0, 6.0) if bounds.high == 6 else Bounds(0.0)


def activation(site: Site) -> int:
    low, high = fused_bounds(site.match.bounds)
    kinds = schema.ActivationFunctionType
    return kinds.NONE if low else kinds.RELU6 if high == 6 else kinds.RELU


def padding(same: bool) -> int:
    return schema.Padding.SAME if same else schema.Padding.VALID


def _spread(site: Site, x: int, bias: np.ndarray) -> tuple[int, int]:
    """A narrow input with its codes spread over int8, and the factor between the two.

    LiteRT's packed convolutions round twice, which errs by up to one unit of the accumulator.
    Spreading makes that unit smaller, and changes no value.
    """
    factor = 2 ** max(8 - site.input_bits[0], 0)
    while factor > 1 and factor * np.abs(bias).max() > LARGEST_BIAS:
        factor //= 2
    if factor == 1:
        return x, 1
    builder, how = site.builder, site.builder.quantization(x)
    zero_point = (how.zero_point + INT8_OFFSET) * factor - INT8_OFFSET
    finer = Quantization([how.scales[0] / factor], zero_point)
    spread = site.tensor("spread", builder.sizes(x), finer)
    return builder.operator(Op.QUANTIZE, [x], spread), factor


def _operands(site: Site, x: int, permutation: list[int]) -> list[int]:
    """The input, the folded kernel in LiteRT's layout, and the bias, with the trained integers."""
    node, builder = site.node, site.builder
    input_scale = builder.quantization(x).scales[0]
    bits, per_channel = node.options.weight_bits, node.options.per_channel
    layer = node.match.detail.layer(site.parameters).at_width(bits, per_channel)
    kernel, folded = layer.kernel_by_channel(), layer.folded()
    grid = weight_grid(kernel, folded, input_scale, bits, per_channel)
    codes = (grid.codes(kernel) * grid.sign).numpy().astype(np.int8).transpose(permutation)
    scales = grid.scale.numpy()[: None if per_channel else 1]
    how = Quantization(scales, axis=permutation.index(max(permutation)))
    bias = grid.bias_codes(folded, input_scale).numpy()
    packed = bits in site.packed_bits and node.match.kind != "transposed_conv"
    x, factor = _spread(site, x, bias) if packed and node.match.kind != "dense" else (x, 1)
    # An int32 accumulator would overflow on 16-bit inputs, and the bias's type chooses it.
    bias = (bias * factor).astype("int64" if site.is_int16 else "int32")
    return [
        x,
        builder.constant(f"{node.key}/kernel", codes, how, packed),
        builder.constant(f"{node.key}/bias", bias, Quantization(scales * input_scale / factor)),
    ]


def convolution(site: Site) -> None:
    match, (x,) = site.match, site.inputs
    geometry = match.detail.convolution
    if any(geometry.paddings):
        paddings = np.reshape([0, 0, *geometry.paddings, 0, 0], [4, 2])
        sizes = zip(match.inputs[0].shape, paddings.sum(1).tolist(), strict=True)
        shape = [size and size + more for size, more in sizes]
        padded = site.tensor("padded", shape, site.builder.quantization(x))
        x = site.builder.operator(Op.PAD, [x, site.indices("paddings", paddings)], padded)
    settings = options(
        "DepthwiseConv2D" if geometry.depthwise else "Conv2D",
        padding=padding(geometry.same_padding),
        strideH=geometry.strides[0],
        strideW=geometry.strides[1],
        dilationHFactor=geometry.dilations[0],
        dilationWFactor=geometry.dilations[1],
        fusedActivationFunction=activation(site),
    )
    if geometry.depthwise:
        settings.depthMultiplier = match.detail.channels // match.inputs[0].shape[-1]
        code, permutation = Op.DEPTHWISE_CONV_2D, [2, 0, 1, 3]
    else:
        code, permutation = Op.CONV_2D, [3, 0, 1, 2]
    site.builder.operator(code, _operands(site, x, permutation), site.output, settings)


def output_shape(match: Match) -> list[tf.Tensor]:
    linear, batch = match.detail, match.output.shape[0]
    size = linear.output_size(match.output)
    return [tf.stack([batch or linear.output_shape[0], size[0], size[1], linear.channels])]


def transposed_convolution(site: Site) -> None:
    geometry = site.match.detail.convolution
    settings = options(
        "TransposeConv",
        padding=padding(geometry.same_padding),
        strideH=geometry.strides[0],
        strideW=geometry.strides[1],
        fusedActivationFunction=activation(site),
    )
    x, kernel, bias = _operands(site, site.inputs[0], [3, 0, 1, 2])
    inputs = [*site.operands, kernel, x, bias]
    site.builder.operator(Op.TRANSPOSE_CONV, inputs, site.output, settings)


def dense(site: Site) -> None:
    settings = options(
        "FullyConnected",
        fusedActivationFunction=activation(site),
        keepNumDims=site.match.output.shape.rank != 2,
    )
    operands = _operands(site, site.inputs[0], [1, 0])
    site.builder.operator(Op.FULLY_CONNECTED, operands, site.output, settings)


def embedding(site: Site) -> None:
    table = site.builder.rounded(f"{site.node.key}/table", site.parameters["table"], site.output)
    site.builder.operator(Op.GATHER, [table, *site.operands], site.output, options("Gather"))
