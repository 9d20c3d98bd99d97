"""Small helpers for reading ops."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, Refused, require

ADD = ("Add", "AddV2")


def split_operands(
    op: tf.Operation, wanted: Callable[[tf.Tensor], bool]
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """A commutative op's two inputs with the `wanted` one first, if there is one."""
    a, b = op.inputs
    return (a, b) if wanted(a) else (b, a) if wanted(b) else None


def other_operand(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    return op.inputs[1] if op.inputs[0] is tensor else op.inputs[0]


def required_constant(tensor: tf.Tensor, name: str) -> np.ndarray:
    value = constant(tensor)
    if value is None:
        raise Refused(f"its {name} is not a constant")
    return value


def require_channels_last(op: tf.Operation) -> None:
    require(op.get_attr("data_format") == b"NHWC", "channels-first is not supported")


def past_identities(match: Match, flow: Dataflow) -> Match:
    while identity := flow.sole_consumer(match.output, "Identity"):
        match = match.extended(identity)
    return match
