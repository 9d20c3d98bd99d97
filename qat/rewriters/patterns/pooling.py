"""Pools and reductions."""

from typing import NamedTuple

import tensorflow as tf

from qat.kernels.interface import Window
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, require, single
from qat.rewriters.patterns.operands import channels_last, required_constant, spatial


class Reduction(NamedTuple):
    axes: tuple[int, ...]
    keep_dims: bool


def pool(op: tf.Operation, flow: Dataflow) -> Match:
    size, strides, padding = (op.get_attr(name) for name in ("ksize", "strides", "padding"))
    across = [(sizes[0], spatial(op, sizes, channels=True)) for sizes in (size, strides)]
    require(across == [(1, 1)] * 2, "it pools over the batch or the channels")
    require(padding != b"EXPLICIT", "LiteRT's pools have no explicit padding")
    window = Window(spatial(op, size), spatial(op, strides), padding == b"SAME")
    kind = "max_pool" if op.type == "MaxPool" else "average_pool"
    return channels_last(single(kind, op, window), op)


def reduction(op: tf.Operation, flow: Dataflow) -> Match:
    axes = required_constant(op.inputs[1], "axis").reshape(-1) % op.inputs[0].shape.rank
    detail = Reduction(tuple(sorted(axes.tolist())), op.get_attr("keep_dims"))
    return single(op.type.lower(), op, detail)
