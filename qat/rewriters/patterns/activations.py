"""Activation functions."""

import functools
from dataclasses import replace

import numpy as np
import tensorflow as tf

from qat.kernels.formulas import FUNCTIONS, Curve
from qat.kernels.interface import UNBOUNDED, Bounds
from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, single
from qat.rewriters.patterns.expressions import PROBE, Expressions, has_own_gradient, same
from qat.rewriters.patterns.operands import other_operand, past_identities

CLAMPS = (
    "Relu",
    "Relu6",
    "Minimum",
    "Maximum",
    "ClipByValue",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxArgs",
)


@functools.cache
def _on_probe() -> dict[Curve, np.ndarray]:
    """Through a graph, since a TF1 script cannot run TensorFlow eagerly."""
    values = {}
    for (kind, setting), function in FUNCTIONS.items():
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, [])
            last = function(x).op
        flow = Dataflow(graph.get_operations(), [x])
        values[Curve(kind, setting)] = Expressions(x, flow).values[last]
    return values


def _leaky(slope: float) -> np.ndarray:
    return np.where(PROBE > 0, PROBE, PROBE * slope)


def _is_stock_swish(known: Curve, ops: tuple[tf.Operation, ...]) -> bool:
    wrappers = [op for op in ops if op.type == "IdentityN"]
    return known.kind == "swish" and [len(op.inputs) for op in wrappers] == [3]  # With x and beta.


def _identify(expressions: Expressions, ops: tuple, value: np.ndarray) -> Match | None:
    x, slope = expressions.x, value[1, 0] / PROBE[1, 0]
    for known, expected in _on_probe().items():
        # TensorFlow's own swish has the ordinary gradient, written by hand.
        if same(value, expected) and (not has_own_gradient(ops) or _is_stock_swish(known, ops)):
            return Match(known.kind, (x,), ops, known)
    if has_own_gradient(ops) or not same(value, _leaky(slope)):
        return None
    # max(x, slope * x) is the same only for slopes below 1, and a weight may pass that.
    compares = any(
        op.type in ("Maximum", "Minimum") and all(constant(t) is None for t in op.inputs)
        for op in ops
    )
    for weight, number in () if compares else expressions.weights.values():
        if np.isclose(slope, number):
            return Match("prelu", (x, weight), ops)
    constants_only = not any(t.name in expressions.weights for op in ops for t in op.inputs)
    if constants_only and 0 < slope < 0.99:
        return Match("leaky_relu", (x,), ops, Curve("leaky_relu", float(np.float32(slope))))
    return None


def curve(op: tf.Operation, expressions: Expressions) -> Match | None:
    """The longest wins: swish over the sigmoid in it, and with the identities that end it."""
    found = (_identify(expressions, *one) for one in reversed([*expressions.containing(op)]))
    return next(filter(None, found), None)


def _bounds(op: tf.Operation, x: tf.Tensor) -> Bounds | None:
    if op.type in ("Relu", "Relu6"):
        return Bounds(0.0, 6.0) if op.type == "Relu6" else Bounds(0.0)
    if op.type.startswith("FakeQuant") and op.get_attr("num_bits") < 8:
        return None  # Only at 8 bits does our own rounding stand in for it.
    limits = [other_operand(op, x)] if op.type in ("Minimum", "Maximum") else op.inputs[1:]
    values = [constant(limit) for limit in limits] or [
        np.array(op.get_attr(n)) for n in ("min", "max")
    ]
    if any(value is None or value.size != 1 or value.ndim > 1 for value in values):
        return None
    numbers = [float(value.item()) for value in values]
    bounds = Bounds(high=numbers[0]) if op.type == "Minimum" else Bounds(*numbers)
    return bounds if bounds.low <= 0 < bounds.high else None  # A grid always holds 0.


def _clamped(match: Match, op: tf.Operation, x: tf.Tensor) -> Match | None:
    if not (new := _bounds(op, x)):
        return None
    bounds = Bounds(max(new.low, match.bounds.low), min(new.high, match.bounds.high))
    return replace(match, bounds=bounds)


def with_clamps(match: Match, flow: Dataflow) -> Match:
    """Fuses a ReLU that follows, as LiteRT does, and any other clamp to constants."""
    while True:
        ahead = past_identities(match, flow)
        op = flow.sole_consumer(ahead.output, *CLAMPS)
        in_network = op and (op.type.startswith("Relu") or flow.in_network(op))
        clamped = in_network and _clamped(ahead, op, ahead.output)
        if not clamped:
            return match
        match = clamped.extended(op, kind="relu" if match.bounds == UNBOUNDED else "")


def relu(op: tf.Operation, flow: Dataflow) -> Match | None:
    x = next(filter(flow.is_activation, op.inputs))
    match = _clamped(Match("relu", (x,), (op,), bounds=UNBOUNDED), op, x)
    return match and with_clamps(match, flow)


def softmax(op: tf.Operation, flow: Dataflow) -> Match:
    return single("softmax" if op.type == "Softmax" else "log_softmax", op)
