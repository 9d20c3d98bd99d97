"""Batch norm and layer norm in any spelling: whatever computes

(x - mean) / sqrt(variance + epsilon) * gamma + beta
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from qat.rewriters.dataflow import SHAPE_OPS, Dataflow, producers, reachable
from qat.rewriters.patterns import batch_norm
from qat.rewriters.patterns.affine import is_per_channel
from qat.rewriters.patterns.batch_norm import Normalization, Opaque
from qat.rewriters.patterns.expressions import PROBE, Expressions, has_own_gradient, same

_MEAN, _VARIANCE = PROBE.mean(-1, keepdims=True), PROBE.var(-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Standardization:
    """A normalization with the statistics of its own input."""

    ops: tuple[tf.Operation, ...]
    axes: tuple[int, ...]
    epsilon: float
    gamma: tf.Tensor | None = None
    beta: tf.Tensor | None = None


def spelled_out(expressions: Expressions) -> Standardization | None:
    """The shortest such expression. Any gamma and beta that follow it are an affine chain."""
    roots = [op for op in expressions.values if op.type in ("Sqrt", "Rsqrt", "Pow")]
    if not (expressions.axes and roots):
        return None
    weights = list(expressions.weights.values())
    for ops, value in expressions.containing(roots[0]):
        for epsilon in {0.0, *(number for number in expressions.numbers if 0 < number < 1)}:
            unit = (PROBE - _MEAN) / np.sqrt(_VARIANCE + epsilon)
            choices = itertools.product([(None, 1.0), *weights], [(None, 0.0), *weights])
            for (gamma, gain), (beta, offset) in choices:
                if same(value, unit * gain + offset) and not has_own_gradient(ops):
                    return Standardization(ops, expressions.axes, epsilon, gamma, beta)
    return None


def through_batch_norm(reshape: tf.Operation, flow: Dataflow) -> Standardization | None:
    """tf-keras's layer norm: a fused batch norm on [1, rows, row size, 1], rows as channels."""
    op = flow.sole_consumer(reshape.outputs[0], *batch_norm.FUSED)
    back = op and flow.sole_consumer(op.outputs[0], "Reshape")
    if not back or op.get_attr("data_format") != b"NCHW" or not op.get_attr("is_training"):
        return None
    sizes, rank = reshape.inputs[1].op, reshape.inputs[0].shape.rank
    if any(tensor.op.type != "Fill" for tensor in op.inputs[1:3]) or sizes.type != "Pack":
        return None
    behind = reachable([sizes.inputs[2].op], lambda o: () if o.type in SHAPE_OPS else producers(o))
    count = sum(one.type == "StridedSlice" for one in behind)
    axes = tuple(range(rank - count, rank))
    return Standardization((reshape, op, back), axes, op.get_attr("epsilon")) if axes else None


def _over_the_batch(expressions: Expressions) -> Normalization | Opaque | None:
    found, x = spelled_out(expressions), expressions.x
    kept = [axis for axis in range(x.shape.rank) if found and axis not in found.axes]
    if not found or len(kept) != 1 or kept == [0]:
        return None
    mean, variance = (
        batch_norm.from_batch(
            (op.outputs[0] for op in reversed(found.ops) if same(expressions.values[op], value)),
            found.ops,
        )
        for value in (_MEAN, _VARIANCE)
    )
    vectors = [tensor for tensor in (found.gamma, found.beta) if tensor is not None]
    if not (mean and variance and all(is_per_channel(vector, x, kept) for vector in vectors)):
        return Opaque(found.ops, kept[0])
    return Normalization(found.ops, kept[0], found.gamma, found.beta, mean, variance, found.epsilon)


def batch_norms(x: tf.Tensor, flow: Dataflow) -> Iterator[Normalization | Opaque]:
    """Those of `x`, but for any that inference spells out, which are affine chains."""
    consumers = flow.consumers(x)
    if x.shape.rank is None or x.dtype != tf.float32:
        return
    has_mean = len(consumers) > 1 and any(op.type == "Mean" for op in consumers)
    if has_mean and (found := _over_the_batch(Expressions(x, flow))):
        yield found
    for op in consumers:
        found = None
        if op.type in batch_norm.FUSED and op.inputs[0] is x:
            found = batch_norm.fused(op, flow)
        elif op.type == "Mul":
            found = batch_norm.synchronized(op, x, flow)
        elif op.type == "Switch":
            found = batch_norm.switched(op, x, flow)
        if found:
            yield found
