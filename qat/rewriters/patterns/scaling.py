"""Batch norm, layer norm and scaling with no convolution to fold into.

The device runs the scaling as a depthwise 1x1 convolution, which rounds once.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from qat.kernels.interface import Convolution
from qat.rewriters import views
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import AFTER_THE_NETWORK, Match, Refused, require
from qat.rewriters.patterns import affine, normalization
from qat.rewriters.patterns.activations import with_clamps
from qat.rewriters.patterns.affine import Step
from qat.rewriters.patterns.batch_norm import Opaque
from qat.rewriters.patterns.epilogue import Linear, with_epilogue
from qat.rewriters.patterns.normalization import Standardization
from qat.rewriters.patterns.pooling import Reduction
from qat.rewriters.views import sizes_of


class LayerNorm(NamedTuple):
    reduction: Reduction
    added_square: float  # Epsilon's part in the sum of a row's squares.
    scaling: Linear  # From the row at length 1.


def _scaling(kind: str, x: tf.Tensor, ops: tuple, axis: int, **fields: Any) -> Match | None:
    sizes = sizes_of(x)
    view = views.as_image(sizes, axis) if sizes else None
    if view is None:
        return None
    linear = Linear(Convolution(depthwise=True), None, x.shape[axis], **fields)
    after, image = views.inverse(view, sizes), views.sizes_after(view, sizes)
    return Match(kind, (x,), ops, linear, before=(view,), after=after, sizes=image)


def _in_place(x: tf.Tensor, found: Opaque, flow: Dataflow) -> Match:
    """It stays as it is, with the gamma and beta that inference folds into it."""
    match = Match("batch_norm", (x,), found.ops)
    while op := flow.sole_consumer(match.output, *affine.OP_TYPES):
        if not affine.steps_of(op, match.output, [found.axis], flow):
            break
        match = match.extended(op, kind="scale")
    return with_clamps(match, flow)


def batch_norm(op: tf.Operation, flow: Dataflow) -> Match | None:
    """Its first op could be of almost any type."""
    for x in filter(flow.is_activation, op.inputs):
        for found in normalization.batch_norms(x, flow):
            if op not in found.ops:
                continue
            if isinstance(found, Opaque):
                return _in_place(x, found, flow)
            match = _scaling("batch_norm", x, found.ops, found.axis, normalization=found)
            if not match:
                raise Refused("too many of its sizes are unknown", found.ops, "batch norm")
            return with_epilogue(match, flow)
    return None


def scale(op: tf.Operation, flow: Dataflow) -> Match | None:
    x = next(filter(flow.is_activation, op.inputs))
    if affine.prepares_noise(op, flow):
        raise Refused("it only scales for the noise of training")
    options = []
    for axis in dict.fromkeys([x.shape.rank - 1, 1][: x.shape.rank]):
        if steps := affine.steps_of(op, x, [axis], flow):
            kind = "batch_norm" if affine.deviations(steps) else "scale"
            if match := _scaling(kind, x, (op,), axis, steps=tuple(steps)):
                match = with_epilogue(match, flow)
                require(
                    "batch_norm" in (match.kind, *match.fused)
                    or affine.in_network(op, steps, flow),
                    AFTER_THE_NETWORK,
                )
                options.append(match)
    return max(options, key=lambda match: len(match.ops), default=None)


def layer_norm(x: tf.Tensor, found: Standardization, flow: Dataflow) -> Match:
    last = x.shape.rank - 1
    given = [Step("Mul", found.gamma), Step("Add", found.beta)]
    steps = [step for step in given if step.operand is not None]
    fits = all(affine.is_per_channel(step.operand, x, [last]) for step in steps)
    if found.axes != (last,) or not fits:
        reason = "LiteRT normalises in integers only over the last axis"
        raise Refused(reason, found.ops, "normalization")
    size = x.shape[-1] or 0
    steps.insert(0, Step("Mul", math.sqrt(size)))
    if not (match := _scaling("layer_norm", x, found.ops, last, steps=tuple(steps))):
        raise Refused("too many of its sizes are unknown", found.ops, "layer norm")
    match = with_epilogue(match, flow)
    detail = LayerNorm(Reduction((last,), True), size * found.epsilon, match.detail)
    return replace(match, detail=detail)


def fused_layer_norm(reshape: tf.Operation, flow: Dataflow) -> Match | None:
    found = normalization.through_batch_norm(reshape, flow)
    return layer_norm(reshape.inputs[0], found, flow) if found else None
