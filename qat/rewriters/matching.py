"""Runs the op table's patterns over a graph."""

from collections import defaultdict
from typing import NamedTuple

import tensorflow as tf

from qat import tf_private
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, Refused
from qat.rewriters.patterns import activations, expressions, normalization, scaling
from qat.rewriters.table import KINDS, Pattern

_PATTERNS: dict[str, list[Pattern]] = defaultdict(list)
for _kind in KINDS.values():
    for _type, _pattern in _kind.patterns.items():
        _PATTERNS[_type].append(_pattern)

_LOOPS = frozenset({"While", "StatelessWhile", "Enter", "TensorListFromTensor"})


class Refusal(NamedTuple):
    title: str
    reason: str
    ops: tuple[tf.Operation, ...]


def _spelled_out(op: tf.Operation, flow: Dataflow) -> Match | None:
    x = next(filter(flow.is_activation, op.inputs))
    ahead = expressions.Expressions(x, flow)
    found = normalization.spelled_out(ahead)
    if found and op in found.ops:
        return scaling.layer_norm(x, found, flow)
    return activations.curve(op, ahead)


def _match(op: tf.Operation, flow: Dataflow) -> Match | list[Match]:
    in_control_flow = op.type != "Switch" and tf_private.in_control_flow(op)
    if not in_control_flow and (norm := scaling.batch_norm(op, flow)):
        return norm
    if op.type in _LOOPS:
        raise Refused("it belongs to a loop")
    if in_control_flow or op.type in ("If", "StatelessIf", "Case"):
        raise Refused("it is inside a cond or a while loop")
    patterns = [_spelled_out] * (op.type in expressions.OP_TYPES) + _PATTERNS.get(op.type, [])
    if patterns and op.outputs[0].dtype != tf.float32:
        raise Refused(f"it computes in {op.outputs[0].dtype.name}")
    activation = next(filter(flow.is_activation, op.inputs))
    if patterns and any(tensor.shape.rank is None for tensor in (activation, *op.outputs)):
        raise Refused("the rank of its input is not known")
    for pattern in patterns:
        if match := pattern(op, flow):
            return match
    raise Refused("qat has no integer form of this op")


def _computes_floats(op: tf.Operation, flow: Dataflow) -> bool:
    if not all(any(map(flow.is_activation, ends)) for ends in (op.inputs, op.outputs)):
        return False
    if "Gather" in op.type:
        return op.outputs[0].dtype.is_floating
    return any(flow.is_activation(t) and t.dtype.is_floating for t in op.inputs)


def find_matches(flow: Dataflow) -> tuple[list[Match], dict[tf.Operation, Refusal]]:
    """The matches in the order of their outputs, and why each other op on activations is none."""
    matches: list[Match] = []
    claimed: set[tf.Operation] = set()
    refusals = {}
    for op in flow.ops:
        if op in claimed or not _computes_floats(op, flow):
            continue
        try:
            found = _match(op, flow)
        except Refused as refused:
            ops = refused.ops or (op,)
            refusals[ops[-1]] = Refusal(refused.title or op.type, refused.reason, ops)
            claimed.update(refused.ops)
        else:
            for match in found if isinstance(found, list) else [found]:
                matches.append(match)
                claimed.update(match.ops)
    return sorted(matches, key=lambda match: flow.position(match.ops[-1])), refusals
