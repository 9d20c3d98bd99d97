"""Batch norm as one fused op, and the moving statistics of any batch norm in training.

Those are found through the ops that update them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import tensorflow as tf

from qat import tf_private
from qat.rewriters.dataflow import (
    VARIABLE_OPS,
    Dataflow,
    producers,
    reachable,
    readers,
    skip_identities,
)
from qat.rewriters.patterns.operands import ADD, other_operand

FUSED = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_ASSIGNMENTS = frozenset({"Assign", "AssignSub", "AssignVariableOp", "AssignSubVariableOp"})
_UPDATE_ARITHMETIC = frozenset({"Identity", "Cast", "Sub", "Mul", "Reshape", "Squeeze", *ADD})


@dataclass(frozen=True, eq=False)
class Statistic:
    """A mean or variance. Only `moving` is set unless it is taken from the batch."""

    moving: tf.Tensor
    reported: tf.Tensor = None  # What the update reads: the batch's value, or see `rate`.
    update: tf.Operation = None


@dataclass(frozen=True, eq=False)
class Normalization:
    ops: tuple[tf.Operation, ...]
    axis: int  # Of the channels.
    gamma: tf.Tensor | None
    beta: tf.Tensor | None
    mean: Statistic
    variance: Statistic
    epsilon: float
    unbiased_variance: bool = False
    rate: float = 1.0  # The reported statistic is moving + rate * (batch - moving).

    @property
    def training(self) -> bool:
        return self.mean.reported is not None


@dataclass(frozen=True, eq=False)
class Opaque:
    """A batch norm in training whose statistics the fused op cannot supply: synchronized, say."""

    ops: tuple[tf.Operation, ...]
    axis: int


def _ops_between(x: tf.Tensor, last: tf.Operation, flow: Dataflow) -> tuple[tf.Operation, ...]:
    def behind(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor is not x and flow.is_activation(tensor)]

    before = set(reachable([last], behind))
    between = reachable(
        filter(before.__contains__, flow.consumers(x)),
        lambda op: before.intersection(flow.readers(op)),
    )
    return tuple(sorted(between, key=flow.position))


def _updated_by(reported: tf.Tensor, own: set[tf.Operation]) -> Statistic | None:
    first = [op for op in reported.consumers() if op not in own]
    ahead = reachable(
        first, lambda op: readers(op) if op.type in _UPDATE_ARITHMETIC and op not in own else ()
    )
    update = next((op for op in ahead if op.type in _ASSIGNMENTS), None)
    if update is None:
        return None
    variable = skip_identities(update.inputs[0])
    if variable.op.type in VARIABLE_OPS:
        return Statistic(variable, reported, update)
    # An existing read, since a new one would be ordered after the update.
    behind = reachable(
        [update.inputs[1].op],
        lambda op: producers(op) if op.type in _UPDATE_ARITHMETIC or op is reported.op else (),
    )
    for op in behind:
        if op.type == "ReadVariableOp" and op.inputs[0] is variable:
            return Statistic(op.outputs[0], reported, update)
    return None


def from_batch(candidates: Iterable[tf.Tensor], own: Iterable[tf.Operation]) -> Statistic | None:
    """Follows a batch statistic to its moving average, keeping out of batch norm's `own` ops."""
    own = set(own)
    return next(filter(None, (_updated_by(tensor, own) for tensor in candidates)), None)


def _axis(op: tf.Operation) -> int:
    return 1 if op.get_attr("data_format").startswith(b"NC") else op.inputs[0].shape.rank - 1


def fused(op: tf.Operation, flow: Dataflow) -> Normalization | Opaque | None:
    _, gamma, beta, mean, variance = op.inputs
    if not all(map(flow.is_parameter, (gamma, beta))):
        return None
    statistics = Statistic(mean), Statistic(variance)
    found = Normalization((op,), _axis(op), gamma, beta, *statistics, op.get_attr("epsilon"))
    if not op.get_attr("is_training"):
        return found if flow.is_parameter(mean) and flow.is_parameter(variance) else None
    batch_mean, batch_variance = (from_batch([tensor], ()) for tensor in op.outputs[1:3])
    if batch_mean is None or batch_variance is None:
        return Opaque((op,), found.axis)
    rate = op.get_attr("exponential_avg_factor")
    return replace(
        found, mean=batch_mean, variance=batch_variance, unbiased_variance=True, rate=rate
    )


def synchronized(multiply: tf.Operation, x: tf.Tensor, flow: Dataflow) -> Opaque | None:
    """x * factor + shift, with a factor from statistics that are masked or span the replicas."""
    add, factor = flow.sole_consumer(multiply.outputs[0], *ADD), other_operand(multiply, x)
    parts = producers(factor.op) if factor.op.type == "Mul" else [factor.op]
    if not (add and flow.is_activation(factor) and any(op.type == "Rsqrt" for op in parts)):
        return None
    if not factor.shape.is_fully_defined():
        return None
    varying = [axis for axis, size in enumerate(factor.shape) if size > 1]
    if len(varying) > 1:
        return None
    axis = x.shape.rank - factor.shape.rank + varying[0] if varying else x.shape.rank - 1
    ops = _ops_between(x, add, flow)
    return Opaque(ops, axis) if axis and any(op.type == "Sum" for op in ops) else None


def switched(switch: tf.Operation, x: tf.Tensor, flow: Dataflow) -> Opaque | None:
    """A TF1 cond between a training and an inference batch norm."""
    op = next((op for op in readers(switch) if op.type in FUSED), None)
    merge = op and flow.sole_consumer(op.outputs[0], "Merge")
    if not merge or tf_private.in_control_flow(merge):
        return None
    both = all(tensor.op.type in FUSED for tensor in merge.inputs)
    return Opaque(_ops_between(x, merge, flow), _axis(op)) if both else None
