"""The op table: every kind of layer that is quantized, and how LiteRT treats its output."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match
from qat.rewriters.patterns import (
    activations,
    affine,
    arithmetic,
    layout,
    linear,
    pooling,
    products,
    resizing,
    scaling,
)
from qat.rewriters.patterns.operands import ADD

Pattern = Callable[[tf.Operation, Dataflow], Match | list[Match] | None]


class Scale(enum.Enum):
    OWN = "its own"
    SHARED = "its inputs'"
    FIXED = "fixed"


class Joins(enum.Enum):
    """When an op without a kernel becomes part of the integer network; see extent.py."""

    ALWAYS = "on the way into a kernel, or after a quantized op"
    AFTER_ANY = "after a quantized op"
    AFTER_ALL = "after quantized ops only"


@dataclass(frozen=True)
class Kind:
    scale: Scale
    about: str  # For the list of supported ops.
    patterns: Mapping[str, Pattern] = field(default_factory=dict)  # By the first op's type.
    joins: Joins = Joins.ALWAYS
    weighted: bool = False
    int16: bool = True  # Whether LiteRT runs it on 16-bit activations.
    fixed_grid: tuple[float, int] | None = None  # Scale and zero point, for the codes 0 to 255.
    # Takes the detail and the inputs' values; see formulas.py.
    compute: Callable[..., tf.Tensor] | None = None


def _on(pattern: Pattern, *types: str) -> dict[str, Pattern]:
    return dict.fromkeys(types, pattern)


def _layer(about: str, patterns: dict[str, Pattern]) -> Kind:
    return Kind(Scale.OWN, about, patterns, weighted=True)


def _curve(about: str, fixed_grid: tuple[float, int] | None = None, **more: Any) -> Kind:
    scale = Scale.FIXED if fixed_grid else Scale.OWN
    return Kind(scale, about, joins=Joins.AFTER_ALL, fixed_grid=fixed_grid, **more)


def _binary(scale: Scale, about: str, op_type: str, **more: Any) -> Kind:
    return Kind(scale, about, _on(arithmetic.binary, op_type), Joins.AFTER_ALL, **more)


def _moving(about: str, pattern: Pattern, *types: str, **more: Any) -> Kind:
    return Kind(Scale.SHARED, about, _on(pattern, *types), **more)


def _pooled(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda w, x: function(x, w.size, w.strides, "SAME" if w.same_padding else "VALID")


_DILATED = _on(linear.dilated_convolution, "SpaceToBatchND")
PROBABILITY, _UNIT = (1 / 256, 0), (1 / 128, 128)

# Where two patterns start at the same type of op, the earlier one is tried first. Batch norm, layer
# norm and the activation functions have many spellings, so matching.py looks for them at any op.
KINDS = {
    "conv": _layer(
        "1-D and 2-D; grouped, strided, dilated", _on(linear.convolution, "Conv2D") | _DILATED
    ),
    "depthwise_conv": _layer(
        "With any depth multiplier; separable convolutions",
        _on(linear.convolution, "DepthwiseConv2dNative"),
    ),
    "transposed_conv": _layer(
        "1-D and 2-D, without dilation", _on(linear.transposed_convolution, "Conv2DBackpropInput")
    ),
    "dense": _layer(
        "A matrix product or einsum with a weight, of any rank",
        _on(products.product, *products.OP_TYPES) | _on(products.tensordot, "Transpose", "Reshape"),
    ),
    "embedding": _layer(
        "The table is stored on the output's grid",
        _on(linear.embedding, "ResourceGather", "GatherV2"),
    ),
    "matmul": Kind(
        Scale.OWN,
        "A batched product or einsum of two activations, as in attention",
        joins=Joins.AFTER_ANY,
        compute=lambda _, a, b: tf.matmul(a, b),
    ),
    "batch_norm": Kind(Scale.OWN, "In any position and spelling", joins=Joins.AFTER_ALL),
    "layer_norm": Kind(
        Scale.OWN,
        "Over the last axis, in any spelling: mean, subtract, L2 norm and scale",
        _on(scaling.fused_layer_norm, "Reshape"),
        Joins.AFTER_ALL,
        int16=False,
    ),
    "l2_norm": Kind(
        Scale.FIXED,
        "As part of layer norm",
        int16=False,
        fixed_grid=_UNIT,
    ),
    "dropout": _moving("In training; it stretches the grid", layout.dropout, "Mul", "RealDiv"),
    "scale": Kind(
        Scale.OWN,
        "Any chain of + - * / with one number per channel, such as rescaling or layer scale",
        _on(scaling.scale, *affine.OP_TYPES),
        Joins.AFTER_ALL,
    ),
    "relu": Kind(
        Scale.OWN,
        "ReLU, ReLU6, hard sigmoid and other clamps around 0",
        _on(activations.relu, *activations.CLAMPS),
    ),
    "add": Kind(Scale.OWN, "With broadcasting, also of a weight", _on(arithmetic.binary, *ADD)),
    "subtract": _binary(Scale.OWN, "Likewise", "Sub", compute=lambda _, a, b: a - b),
    "multiply": _binary(Scale.OWN, "Likewise", "Mul"),
    "minimum": _binary(Scale.SHARED, "Likewise", "Minimum"),
    "maximum": _binary(Scale.SHARED, "Likewise", "Maximum"),
    "sigmoid": _curve("Not rounded in training if no kernel follows", PROBABILITY),
    "tanh": _curve("Likewise", _UNIT),
    "softmax": Kind(
        Scale.FIXED,
        "Likewise",
        _on(activations.softmax, "Softmax"),
        Joins.AFTER_ALL,
        fixed_grid=PROBABILITY,
    ),
    "log_softmax": Kind(
        Scale.FIXED,
        "Likewise",
        _on(activations.softmax, "LogSoftmax"),
        Joins.AFTER_ALL,
        int16=False,
        fixed_grid=(16 / 256, 255),
    ),
    "swish": _curve("In any spelling; a sigmoid and a product"),
    "hard_swish": _curve("In any spelling", int16=False),
    "gelu": _curve("Exact or by tanh, in any spelling"),
    "elu": _curve("With alpha 1", int16=False),
    "leaky_relu": _curve("In any spelling"),
    "prelu": Kind(
        Scale.OWN,
        "In any spelling",
        joins=Joins.AFTER_ALL,
        int16=False,
        compute=lambda _, x, slope: tf.where(x > 0, x, x * slope),
    ),
    "mean": Kind(
        Scale.OWN,
        "Over constant axes",
        _on(pooling.reduction, "Mean"),
    ),
    "sum": Kind(Scale.OWN, "Likewise", _on(pooling.reduction, "Sum"), Joins.AFTER_ALL),
    "max": _moving("Likewise", pooling.reduction, "Max"),
    "min": _moving("Likewise", pooling.reduction, "Min"),
    "max_pool": _moving("1-D and 2-D", pooling.pool, "MaxPool", compute=_pooled(tf.nn.max_pool2d)),
    "average_pool": _moving("Likewise", pooling.pool, "AvgPool", compute=_pooled(tf.nn.avg_pool2d)),
    "resize_bilinear": _moving("To any size", resizing.resize, "ResizeBilinear"),
    "resize_nearest": Kind(
        Scale.SHARED,
        "Likewise",
        _on(resizing.resize, "ResizeNearestNeighbor")
        | _on(resizing.stacked, "Pack")
        | _on(resizing.repeated, "ExpandDims"),
    ),
    "concat": _moving("Also with a weight, such as a class token", layout.concat, "ConcatV2"),
    "stack": _moving("Along any axis", layout.concat, "Pack"),
    "split": _moving("Also unstack", layout.split, "Split", "SplitV", "Unpack"),
    "slice": _moving("Strided too, up to rank 5", layout.sliced, "Slice", "StridedSlice"),
    "gather": _moving("From an activation", layout.gather, "GatherV2"),
    "tile": _moving("Also repeat", layout.tile, "Tile"),
    "pad": _moving("With zeros", layout.pad, "Pad", "PadV2"),
    "mirror_pad": _moving("Reflecting or symmetric", layout.pad, "MirrorPad"),
    "transpose": _moving("In a constant order", layout.transpose, "Transpose"),
    "reshape": _moving(
        "Also squeeze and expand", layout.reshape, "Reshape", "Squeeze", "ExpandDims"
    ),
    "depth_to_space": _moving(
        "Pixel shuffle",
        layout.shuffle_pixels,
        "DepthToSpace",
        int16=False,
        compute=lambda block, x: tf.nn.depth_to_space(x, block),
    ),
    "space_to_depth": _moving(
        "Its inverse",
        layout.shuffle_pixels,
        "SpaceToDepth",
        int16=False,
        compute=lambda block, x: tf.nn.space_to_depth(x, block),
    ),
    "identity": _moving(
        "Also stop_gradient", layout.identity, "Identity", "StopGradient", "EnsureShape", "Cast"
    ),
}
