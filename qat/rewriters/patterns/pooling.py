"""Pools and means."""

from typing import NamedTuple

import tensorflow as tf

from qat.kernels.interface import Window
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, require, single
from qat.rewriters.patterns.operands import require_channels_last, required_constant


class Reduction(NamedTuple):
    axes: tuple[int, ...]
    keep_dims: bool


def pool(op: tf.Operation, flow: Dataflow) -> Match:
    require_channels_last(op)
    size, strides, padding = (op.get_attr(name) for name in ("ksize", "strides", "padding"))
    require(size[::3] == strides[::3] == [1, 1], "it pools over the batch or the channels")
    require(padding != b"EXPLICIT", "LiteRT's pools have no explicit padding")
    window = Window(tuple(size[1:3]), tuple(strides[1:3]), padding == b"SAME")
    return single("max_pool" if op.type == "MaxPool" else "average_pool", op, window)


def reduction(op: tf.Operation, flow: Dataflow) -> Match:
    axes = required_constant(op.inputs[1], "axis").reshape(-1) % op.inputs[0].shape.rank
    detail = Reduction(tuple(sorted(axes.tolist())), op.get_attr("keep_dims"))
    return single(op.type.lower(), op, detail)
