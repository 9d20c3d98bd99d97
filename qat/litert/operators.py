"""The LiteRT operators for each kind in the op table."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from qat.grid import INT8_OFFSET
from qat.litert import layers
from qat.litert.builder import Op, Quantization, options
from qat.litert.site import Emitter, Site
from qat.rewriters.dataflow import constant
from qat.rewriters.match import Match
from qat.rewriters.table import PROBABILITY


def _plain(
    code: int,
    name: str = "",
    fields: Callable[[Site], dict[str, Any]] = lambda site: {},
    operands: slice = slice(0),
) -> Emitter:
    """One operator with `name`'s options. `operands` are among the graph op's inputs."""
    return Emitter(
        lambda site: site.emit(code, settings=options(name, **fields(site)) if name else None),
        lambda match: list(match.ops[-1].inputs)[operands],
    )


def _arithmetic(code: int, name: str, **fields: Any) -> Emitter:
    return _plain(code, name, lambda s: {"fusedActivationFunction": layers.activation(s), **fields})


def _attributes(site: Site, *names: str) -> dict[str, Any]:
    """The graph op's attributes under the schema's names."""
    camel = ["".join(w.title() if i else w for i, w in enumerate(n.split("_"))) for n in names]
    return dict(zip(camel, map(site.match.ops[-1].get_attr, names), strict=True))


def _window(site: Site) -> dict[str, Any]:
    window = site.match.detail
    names = ("filterHeight", "filterWidth", "strideH", "strideW")
    sizes = dict(zip(names, (*window.size, *window.strides), strict=True))
    return {"padding": layers.padding(window.same_padding), **sizes}


def _reduction(code: int) -> Emitter:
    def emit(site: Site) -> None:
        axes, keep_dims = site.match.detail
        site.emit(code, site.indices("axes", axes), settings=options("Reducer", keepDims=keep_dims))

    return Emitter(emit)


def _relu(site: Site) -> None:
    low, high = layers.fused_bounds(site.match.bounds)
    site.emit(Op.QUANTIZE if low else Op.RELU6 if high == 6 else Op.RELU)


def _swish(site: Site) -> None:
    scale, zero_point = PROBABILITY
    how = (
        Quantization([2.0**-15])
        if site.is_int16
        else Quantization([scale], zero_point - INT8_OFFSET)
    )
    gate = site.tensor("gate", site.match.output.shape, how)
    site.emit(
        Op.MUL, site.builder.operator(Op.LOGISTIC, site.inputs, gate), settings=options("Mul")
    )


def _l2_norm(site: Site) -> None:
    """The operator has no epsilon, so the rows get extra entries whose squares add up to it."""
    builder, (x,), (*rows, size) = site.builder, site.inputs, site.match.output.shape
    how, settings = builder.quantization(x), options("L2Norm")
    squares = site.match.detail / float(how.scales[0]) ** 2
    if squares < 0.5:
        return site.emit(Op.L2_NORMALIZATION, settings=settings)
    room = max(127 - how.zero_point, -128 - how.zero_point, key=abs)
    step = max(1, min(abs(room), math.isqrt(int(squares / 256))))
    count = round(squares / step**2)
    filler = np.array(how.zero_point + math.copysign(step, room), np.int8)
    widths = site.indices("paddings", [[0, 0]] * len(rows) + [[0, count]])
    inputs = [x, widths, builder.constant(f"{site.node.key}/epsilon", filler, how)]
    wide = builder.operator(Op.PADV2, inputs, site.tensor("wide", [*rows, size + count], how))
    unit = site.tensor("wide_unit", [*rows, size + count], builder.quantization(site.output))
    builder.operator(Op.L2_NORMALIZATION, [wide], unit, settings)
    begin = site.indices("begin", [0] * (len(rows) + 1))
    sizes = site.indices("sizes", [-1] * len(rows) + [size])
    builder.operator(Op.SLICE, [unit, begin, sizes], site.output)


def _reshape(site: Site) -> None:
    move, builder, key = site.match.detail, site.builder, site.node.key
    if move is None:
        return site.emit(Op.RESHAPE)
    before = site.match.inputs[0].shape
    sources, known = move.sources(before), site.indices("shape", [n or -1 for n in move.after])
    if not any(axis is not None for axis in sources):
        return site.emit(Op.RESHAPE, known)

    def sizes(code: int, name: str, count: int, inputs: list[int], settings: Any) -> int:
        return builder.operator(
            code, inputs, builder.tensor(f"{key}/{name}", [count], "int32"), settings
        )

    read = sizes(Op.SHAPE, "read", len(before), site.inputs, options("Shape", outType=2))
    count = len(before) + len(sources)
    both = sizes(Op.CONCATENATION, "both", count, [read, known], options("Concatenation"))
    picks = [len(before) + i if axis is None else axis for i, axis in enumerate(sources)]
    inputs = [both, site.indices("picks", picks)]
    site.emit(Op.RESHAPE, sizes(Op.GATHER, "picked", len(picks), inputs, options("Gather")))


def _slice(site: Site) -> None:
    if site.match.ops[-1].type == "Slice":
        return site.emit(Op.SLICE)
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    site.emit(Op.STRIDED_SLICE, settings=options("StridedSlice", **_attributes(site, *masks)))


def _split(site: Site) -> None:
    axis, begin, end, drops_axis = site.match.detail
    chosen = np.arange(site.match.inputs[0].shape.rank) == axis
    others = 2 ** len(chosen) - 1 - 2**axis
    site.emit(
        Op.STRIDED_SLICE,
        site.indices("begin", chosen * begin),
        site.indices("end", chosen * end),
        site.indices("strides", np.ones(len(chosen))),
        settings=options(
            "StridedSlice", beginMask=others, endMask=others, shrinkAxisMask=drops_axis * 2**axis
        ),
    )


def _resize(code: int, name: str) -> Emitter:
    def size(match: Match) -> list[tf.Tensor]:
        known = match.output.shape[1:3]
        return [
            tf.constant(known.as_list()) if known.is_fully_defined() else match.ops[-1].inputs[1]
        ]

    def fields(site: Site) -> dict[str, Any]:
        how = site.match.detail
        return {"alignCorners": how.align_corners, "halfPixelCenters": how.half_pixel_centers}

    return Emitter(_plain(code, name, fields).emit, size)


def _gathering(site: Site) -> dict[str, Any]:
    axis = constant(site.match.ops[-1].inputs[2]).item() % site.match.inputs[0].shape.rank
    return {"axis": axis, **_attributes(site, "batch_dims")}


_SECOND = slice(1, 2)
EMITTERS: dict[str, Emitter] = {
    "conv": Emitter(layers.convolution),
    "depthwise_conv": Emitter(layers.convolution),
    "batch_norm": Emitter(layers.convolution),
    "scale": Emitter(layers.convolution),
    "transposed_conv": Emitter(layers.transposed_convolution, layers.output_shape),
    "dense": Emitter(layers.dense),
    "embedding": Emitter(layers.embedding, lambda match: [match.detail.indices]),
    "matmul": _plain(Op.BATCH_MATMUL, "BatchMatMul"),
    "l2_norm": Emitter(_l2_norm),
    "relu": Emitter(_relu),
    "add": _arithmetic(Op.ADD, "Add", potScaleInt16=False),
    "subtract": _arithmetic(Op.SUB, "Sub", potScaleInt16=False),
    "multiply": _arithmetic(Op.MUL, "Mul"),
    "minimum": _plain(Op.MINIMUM),
    "maximum": _plain(Op.MAXIMUM),
    "sigmoid": _plain(Op.LOGISTIC),
    "tanh": _plain(Op.TANH),
    "softmax": _plain(Op.SOFTMAX, "Softmax", lambda site: {"beta": 1.0}),
    "log_softmax": _plain(Op.LOG_SOFTMAX),
    "swish": Emitter(_swish),
    "hard_swish": _plain(Op.HARD_SWISH),
    "gelu": _plain(Op.GELU, "Gelu", lambda site: {"approximate": bool(site.match.detail.setting)}),
    "elu": _plain(Op.ELU),
    "leaky_relu": _plain(Op.LEAKY_RELU, "LeakyRelu", lambda s: {"alpha": s.match.detail.setting}),
    "prelu": _plain(Op.PRELU),
    "mean": _reduction(Op.MEAN),
    "sum": _reduction(Op.SUM),
    "max": _reduction(Op.REDUCE_MAX),
    "min": _reduction(Op.REDUCE_MIN),
    "max_pool": _plain(Op.MAX_POOL_2D, "Pool2D", _window),
    "average_pool": _plain(Op.AVERAGE_POOL_2D, "Pool2D", _window),
    "resize_bilinear": _resize(Op.RESIZE_BILINEAR, "ResizeBilinear"),
    "resize_nearest": _resize(Op.RESIZE_NEAREST_NEIGHBOR, "ResizeNearestNeighbor"),
    "concat": _plain(Op.CONCATENATION, "Concatenation", lambda site: {"axis": site.match.detail}),
    "stack": _plain(
        Op.PACK, "Pack", lambda site: {"axis": site.match.detail, "valuesCount": len(site.inputs)}
    ),
    "split": Emitter(_split),
    "slice": Emitter(_slice, lambda match: list(match.ops[-1].inputs)[1:]),
    "gather": _plain(Op.GATHER, "Gather", _gathering, _SECOND),
    "tile": _plain(Op.TILE, operands=_SECOND),
    "pad": _plain(Op.PAD, operands=_SECOND),
    "mirror_pad": _plain(
        Op.MIRROR_PAD,
        "MirrorPad",
        lambda site: {"mode": int(site.match.ops[-1].get_attr("mode") == b"SYMMETRIC")},
        _SECOND,
    ),
    "transpose": Emitter(lambda s: s.emit(Op.TRANSPOSE, s.indices("order", s.match.detail.order))),
    "reshape": Emitter(_reshape, lambda match: [] if match.detail else [match.ops[-1].inputs[1]]),
    "depth_to_space": _plain(
        Op.DEPTH_TO_SPACE, "DepthToSpace", lambda site: {"blockSize": site.match.detail}
    ),
    "space_to_depth": _plain(
        Op.SPACE_TO_DEPTH, "SpaceToDepth", lambda site: {"blockSize": site.match.detail}
    ),
}
