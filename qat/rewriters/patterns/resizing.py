"""Resizing images."""

from typing import NamedTuple

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, single


class Sampling(NamedTuple):
    align_corners: bool = False
    half_pixel_centers: bool = False


def resize(op: tf.Operation, flow: Dataflow) -> Match:
    kind = "resize_bilinear" if op.type == "ResizeBilinear" else "resize_nearest"
    return single(kind, op, Sampling(*map(op.get_attr, Sampling._fields)))


def _repeats(op: tf.Operation, axis: int) -> bool:
    return op.get_attr("axis") == axis and all(tensor is op.inputs[0] for tensor in op.inputs)


def _repeated(expand: tf.Operation, axis: int, flow: Dataflow) -> tuple[tf.Operation, ...]:
    """The ops of a tf.repeat of each entry along `axis` of an image, or none."""
    tile = expand and flow.sole_consumer(expand.outputs[0], "Tile")
    reshape = tile and flow.sole_consumer(tile.outputs[0], "Reshape")
    if not reshape or expand.inputs[0].shape.rank != 4 or constant(expand.inputs[1]) != axis + 1:
        return ()
    sizes, times = expand.inputs[0].shape.as_list(), tile.outputs[0].shape[axis + 1]
    if not (
        times
        and sizes[axis]
        and tile.outputs[0].shape == [*sizes[: axis + 1], times, *sizes[axis + 1 :]]
    ):
        return ()
    sizes[axis] *= times
    return (expand, tile, reshape) if reshape.outputs[0].shape == sizes else ()


def repeated(first: tf.Operation, flow: Dataflow) -> Match | None:
    """Upsampling as two repeats, which is how Keras 3 writes it."""
    rows = _repeated(first, 1, flow)
    columns = rows and _repeated(flow.sole_consumer(rows[-1].outputs[0], "ExpandDims"), 2, flow)
    sampling = Sampling(half_pixel_centers=True)
    return (
        Match("resize_nearest", (first.inputs[0],), rows + columns, sampling) if columns else None
    )


def stacked(columns: tf.Operation, flow: Dataflow) -> Match | None:
    """Upsampling as two stacks and a reshape, which is how the Object Detection API writes it."""
    rows = flow.sole_consumer(columns.outputs[0], "Pack")
    reshape = rows and flow.sole_consumer(rows.outputs[0], "Reshape")
    x = columns.inputs[0]
    if not (reshape and x.shape.rank == 4 and _repeats(columns, 3) and _repeats(rows, 2)):
        return None
    _, height, width, channels = x.shape
    if not (height and width):
        return None
    expected = [height * len(rows.inputs), width * len(columns.inputs), channels]
    if reshape.outputs[0].shape[1:].as_list() != expected:
        return None
    return Match("resize_nearest", (x,), (columns, rows, reshape), Sampling())
