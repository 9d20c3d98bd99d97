"""Small helpers for reading ops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, Refused
from qat.rewriters.views import Transposition, sizes_of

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


def _is_channels_first(op: tf.Operation) -> bool:
    return op.get_attr("data_format") == b"NCHW"


def spatial(op: tf.Operation, per_axis: Sequence[Any], channels: bool = False) -> Any:
    """The entries for height and width, or that for the `channels`, in the op's data format."""
    if channels:
        return per_axis[1 if _is_channels_first(op) else 3]
    return tuple(per_axis[2:4] if _is_channels_first(op) else per_axis[1:3])


def channels_last(match: Match, op: tf.Operation) -> Match:
    """The device has only that layout, so a channels-first op goes between two transposes."""
    if not _is_channels_first(op):
        return match
    move = Transposition((0, 2, 3, 1))
    sizes = move.sizes(sizes_of(match.output))
    return replace(match, before=((move,),), after=(move.inverse(),), sizes=sizes)


def past_identities(match: Match, flow: Dataflow) -> Match:
    while identity := flow.sole_consumer(match.output, "Identity"):
        match = match.extended(identity)
    return match
