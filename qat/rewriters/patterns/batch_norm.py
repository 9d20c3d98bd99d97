"""Batch norm, as one fused op or spelled out:

    x * factor + (beta - mean * factor),  where factor = rsqrt(variance + epsilon) * gamma

While training, the moving statistics are found through the ops that update them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from qat import tf_private
from qat.rewriters.dataflow import (
    VARIABLE_OPS,
    Dataflow,
    constant,
    producers,
    reachable,
    readers,
    skip_identities,
)
from qat.rewriters.patterns.operands import ADD, other_operand, split_operands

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


def _ops_between(x: tf.Tensor, last: tf.Operation, flow: Dataflow) -> tuple[tf.Operation, ...]:
    def behind(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor is not x and flow.is_activation(tensor)]

    _, *earlier = reachable([last], behind)
    return (*earlier, last)


def _from_batch(reported: tf.Tensor, own: set[tf.Operation]) -> Statistic | None:
    """Follows a batch statistic to its moving average, keeping out of batch norm's `own` ops."""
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


def _fused(op: tf.Operation, flow: Dataflow) -> Normalization | Opaque | None:
    _, gamma, beta, mean, variance = op.inputs
    if op.get_attr("data_format") != b"NHWC" or not all(map(flow.is_parameter, (gamma, beta))):
        return None
    found = Normalization(
        (op,), gamma, beta, Statistic(mean), Statistic(variance), op.get_attr("epsilon")
    )
    if not op.get_attr("is_training"):
        return found if flow.is_parameter(mean) and flow.is_parameter(variance) else None
    batch_mean, batch_variance = (_from_batch(tensor, set()) for tensor in op.outputs[1:3])
    if batch_mean is None or batch_variance is None:
        return Opaque((op,))
    rate = op.get_attr("exponential_avg_factor")
    return replace(
        found, mean=batch_mean, variance=batch_variance, unbiased_variance=True, rate=rate
    )


def _is_batch_mean(mean: tf.Tensor, x: tf.Tensor) -> bool:
    if mean.op.type == "Squeeze":
        mean = mean.op.inputs[0]
    if mean.op.type != "Mean" or mean.op.inputs[0] is not x:
        return False
    axes = constant(mean.op.inputs[1])
    return axes is not None and sorted(axes.reshape(-1)) == list(range(x.shape.rank - 1))


def _split_shift(shift: tf.Tensor, factor: tf.Tensor) -> tuple[tf.Tensor | None, tf.Tensor] | None:
    """beta and mean, from `beta - mean * factor` or `-mean * factor`."""
    beta, product = shift.op.inputs if shift.op.type == "Sub" else (None, shift)
    if product.op.type != "Mul" or not any(tensor is factor for tensor in product.op.inputs):
        return None
    mean = other_operand(product.op, factor)
    if beta is not None:
        return beta, mean
    return (None, mean.op.inputs[0]) if mean.op.type == "Neg" else None


def _spelled_out(
    multiply: tf.Operation, x: tf.Tensor, flow: Dataflow
) -> Normalization | Opaque | None:
    add = flow.sole_consumer(multiply.outputs[0], *ADD)
    factor = other_operand(multiply, x)
    inverse_deviation, gamma = factor, None
    if factor.op.type == "Mul":
        parts = split_operands(factor.op, lambda tensor: tensor.op.type == "Rsqrt")
        inverse_deviation, gamma = parts or (factor, None)
    if add is None or inverse_deviation.op.type != "Rsqrt":
        return None
    shift = other_operand(add, multiply.outputs[0])
    beta_and_mean, total = _split_shift(shift, factor), inverse_deviation.op.inputs[0].op
    if beta_and_mean is None or total.type not in ADD:
        return None
    (beta, mean), (variance, epsilon) = beta_and_mean, total.inputs
    value = constant(epsilon)
    vectors = [tensor for tensor in (gamma, beta) if tensor is not None]
    if value is None or value.size != 1 or not all(map(flow.is_parameter, vectors)):
        return None
    if any(tensor.shape != x.shape[-1:] for tensor in (*vectors, mean, variance)):
        return None

    own = _ops_between(x, add, flow)
    if flow.is_parameter(mean) and flow.is_parameter(variance):
        statistics: list[Statistic | None] = [Statistic(mean), Statistic(variance)]
    else:
        statistics = [_from_batch(tensor, set(own)) for tensor in (mean, variance)]
    if statistics[0] is None or statistics[1] is None:
        return Opaque(own)
    found = Normalization(own, gamma, beta, statistics[0], statistics[1], value.item())
    return Opaque(own) if found.training and not _is_batch_mean(mean, x) else found


def _switched(switch: tf.Operation, x: tf.Tensor, flow: Dataflow) -> Opaque | None:
    """A TF1 cond between a training and an inference batch norm."""
    fused = next((op for op in readers(switch) if op.type in FUSED), None)
    merge = fused and flow.sole_consumer(fused.outputs[0], "Merge")
    if not merge or tf_private.in_control_flow(merge):
        return None
    return (
        Opaque(_ops_between(x, merge, flow))
        if all(t.op.type in FUSED for t in merge.inputs)
        else None
    )


def all_on(x: tf.Tensor, flow: Dataflow) -> Iterator[Normalization | Opaque]:
    """The batch norms over the last axis of `x`."""
    for op in flow.consumers(x):
        found: Normalization | Opaque | None = None
        if op.type in FUSED and op.inputs[0] is x:
            found = _fused(op, flow)
        elif op.type == "Mul":
            found = _spelled_out(op, x, flow)
        elif op.type == "Switch":
            found = _switched(op, x, flow)
        if found:
            yield found


def find(x: tf.Tensor, flow: Dataflow) -> Normalization | None:
    """The batch norm that is all the network does with `x`, if the fused op can take it over."""
    found = next(all_on(x, flow), None)
    sole = found and not flow.is_output(x) and set(flow.consumers(x)) <= set(found.ops)
    return found if sole and isinstance(found, Normalization) else None
