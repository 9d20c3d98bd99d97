"""The LiteRT operators for each kind in the op table. Versions are those that first had int8."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from qat.grid import weight_grid
from qat.kernels.interface import RELU, RELU6, UNBOUNDED
from qat.litert.builder import Builder, Op, Quantization, options
from qat.rewriters.plan import Node

_FUSED = schema.ActivationFunctionType
_ACTIVATIONS = {UNBOUNDED: _FUSED.NONE, RELU: _FUSED.RELU, RELU6: _FUSED.RELU6}


@dataclass(frozen=True, eq=False)
class Site:
    """One node, with its tensors in the file."""

    builder: Builder
    node: Node
    inputs: list[int]
    output: int
    parameters: dict[str, tf.Tensor]  # The values of a layer's weights.
    operands: list[int]  # What `computed_operands` asked for.

    def emit(self, code: int, version: int, *more_inputs: int, settings: object = None) -> None:
        self.builder.operator(code, version, [*self.inputs, *more_inputs], self.output, settings)

    def indices(self, name: str, values: object) -> int:
        return self.builder.indices(f"{self.node.key}/{name}", values)

    def quantization(self, tensor: int) -> Quantization:
        parameters = self.builder[tensor].quantization
        return Quantization(parameters.scale, int(parameters.zeroPoint[0]))


def computed_operands(node: Node) -> list[tf.Tensor]:
    """The tensors, such as shapes, that a node needs and that are only known at run time."""
    match = node.match
    if match.kind == "reshape" and match.output.shape.as_list().count(None) > 1:
        op = match.ops[-1]
        return [op.inputs[1]] if op.type == "Reshape" else []
    if match.kind.startswith("resize") and None in match.output.shape[1:3]:
        return [match.ops[-1].inputs[1]]
    return []


def _padding(same: bool) -> int:
    return schema.Padding.SAME if same else schema.Padding.VALID


def _weights(site: Site, permutation: list[int]) -> list[int]:
    """The folded kernel in LiteRT's layout, and the bias: the integers that training used."""
    node, input_scale = site.node, site.quantization(site.inputs[0]).scales[0]
    layer = node.match.detail.layer(site.parameters)
    kernel, folded = layer.kernel_by_channel(), layer.folded()
    grid = weight_grid(
        kernel, folded, input_scale, node.options.weight_bits, node.options.per_channel
    )
    codes = (grid.codes(kernel) * grid.sign).numpy().astype(np.int8).transpose(permutation)
    scales = grid.scale.numpy()[: None if node.options.per_channel else 1]
    axis = permutation.index(max(permutation))
    bias = grid.bias_codes(folded, input_scale).numpy().astype(np.int32)
    return [
        site.builder.constant(f"{node.key}/kernel", codes, Quantization(scales, axis=axis)),
        site.builder.constant(f"{node.key}/bias", bias, Quantization(scales * input_scale)),
    ]


def _convolution(site: Site) -> None:
    match, (x,) = site.node.match, site.inputs
    geometry = match.detail.convolution
    if any(geometry.paddings):
        paddings = np.reshape([0, 0, *geometry.paddings, 0, 0], [4, 2])
        sizes = zip(match.inputs[0].shape, paddings.sum(1).tolist(), strict=True)
        shape = [size and size + more for size, more in sizes]
        padded = site.builder.tensor(f"{site.node.key}/padded", shape, "int8", site.quantization(x))
        x = site.builder.operator(Op.PAD, 2, [x, site.indices("paddings", paddings)], padded)
    settings = options(
        "DepthwiseConv2D" if geometry.depthwise else "Conv2D",
        padding=_padding(geometry.same_padding),
        strideH=geometry.strides[0],
        strideW=geometry.strides[1],
        dilationHFactor=geometry.dilations[0],
        dilationWFactor=geometry.dilations[1],
        fusedActivationFunction=_ACTIVATIONS[match.bounds],
    )
    if geometry.depthwise:
        settings.depthMultiplier = match.output.shape[-1] // match.inputs[0].shape[-1]
        code, version, permutation = Op.DEPTHWISE_CONV_2D, 3, [2, 0, 1, 3]
    else:
        grouped = match.detail.kernel.shape[2] != match.inputs[0].shape[3]
        code, version, permutation = Op.CONV_2D, 6 if grouped else 3, [3, 0, 1, 2]
    site.builder.operator(code, version, [x, *_weights(site, permutation)], site.output, settings)


def _batch_norm(site: Site) -> None:
    """A depthwise 1x1 convolution, which takes only images."""
    shape, builder = site.node.match.output.shape.as_list(), site.builder
    if len(shape) == 4:
        return _convolution(site)
    pixels = [None if None in shape else int(np.prod(shape[:-1])), 1, 1, shape[-1]]
    before, after = (
        builder.tensor(f"{site.node.key}/{name}", pixels, "int8", site.quantization(like))
        for name, like in (("before", site.inputs[0]), ("after", site.output))
    )
    builder.operator(
        Op.RESHAPE, 1, [*site.inputs, site.indices("pixels", [-1, *pixels[1:]])], before
    )
    _convolution(replace(site, inputs=[before], output=after))
    builder.operator(
        Op.RESHAPE, 1, [after, site.indices("shape", [n or -1 for n in shape])], site.output
    )


def _dense(site: Site) -> None:
    node = site.node
    settings = options(
        "FullyConnected",
        fusedActivationFunction=_ACTIVATIONS[node.match.bounds],
        keepNumDims=node.match.output.shape.rank != 2,
    )
    version = 12 if node.options.per_channel else 5
    site.emit(Op.FULLY_CONNECTED, version, *_weights(site, [1, 0]), settings=settings)


def _add(site: Site) -> None:
    activation = _ACTIVATIONS[site.node.match.bounds]
    site.emit(Op.ADD, 2, settings=options("Add", fusedActivationFunction=activation))


def _pool(code: int) -> Callable[[Site], None]:
    def emit(site: Site) -> None:
        window = site.node.match.detail
        settings = options(
            "Pool2D",
            padding=_padding(window.same_padding),
            filterHeight=window.size[0],
            filterWidth=window.size[1],
            strideH=window.strides[0],
            strideW=window.strides[1],
        )
        site.emit(code, 2, settings=settings)

    return emit


def _reduction(code: int) -> Callable[[Site], None]:
    def emit(site: Site) -> None:
        axes, keep_dims = site.node.match.detail
        site.emit(
            code, 2, site.indices("axes", axes), settings=options("Reducer", keepDims=keep_dims)
        )

    return emit


def _reshape(site: Site) -> None:
    op, shape = site.node.match.ops[-1], site.node.match.output.shape.as_list()
    if site.operands:
        site.emit(Op.RESHAPE, 1, *site.operands)
    elif shape.count(None) <= 1:
        site.emit(Op.RESHAPE, 1, site.indices("shape", [size or -1 for size in shape]))
    elif op.type == "Squeeze":
        site.emit(
            Op.SQUEEZE, 1, settings=options("Squeeze", squeezeDims=op.get_attr("squeeze_dims"))
        )
    else:
        site.emit(Op.EXPAND_DIMS, 1, site.indices("axis", tf.get_static_value(op.inputs[1])))


def _resize(code: int, name: str) -> Callable[[Site], None]:
    def emit(site: Site) -> None:
        how, size = site.node.match.detail, site.node.match.output.shape[1:3].as_list()
        settings = options(
            name, alignCorners=how.align_corners, halfPixelCenters=how.half_pixel_centers
        )
        site.emit(code, 3, *(site.operands or [site.indices("size", size)]), settings=settings)

    return emit


EMITTERS: dict[str, Callable[[Site], None]] = {
    "conv": _convolution,
    "depthwise_conv": _convolution,
    "dense": _dense,
    "batch_norm": _batch_norm,
    "add": _add,
    "relu": lambda site: site.emit(Op.RELU if site.node.match.bounds == RELU else Op.RELU6, 2),
    "softmax": lambda site: site.emit(Op.SOFTMAX, 2, settings=options("Softmax", beta=1.0)),
    "sigmoid": lambda site: site.emit(Op.LOGISTIC, 2),
    "mean": _reduction(Op.MEAN),
    "max": _reduction(Op.REDUCE_MAX),
    "max_pool": _pool(Op.MAX_POOL_2D),
    "average_pool": _pool(Op.AVERAGE_POOL_2D),
    "resize_bilinear": _resize(Op.RESIZE_BILINEAR, "ResizeBilinear"),
    "resize_nearest": _resize(Op.RESIZE_NEAREST_NEIGHBOR, "ResizeNearestNeighbor"),
    "concat": lambda site: site.emit(
        Op.CONCATENATION, 2, settings=options("Concatenation", axis=site.node.match.detail)
    ),
    "pad": lambda site: site.emit(Op.PAD, 2, site.indices("paddings", site.node.match.detail)),
    "reshape": _reshape,
}
