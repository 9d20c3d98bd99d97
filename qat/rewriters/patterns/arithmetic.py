"""Arithmetic between two tensors."""

import tensorflow as tf

from qat.rewriters.dataflow import VARIABLE_OPS, Dataflow, producers, reachable
from qat.rewriters.match import Match, require
from qat.rewriters.patterns.activations import with_clamps
from qat.rewriters.patterns.operands import past_identities

KINDS = {
    "Add": "add",
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Minimum": "minimum",
    "Maximum": "maximum",
}


def _is_learned(tensor: tf.Tensor) -> bool:
    return any(op.type in VARIABLE_OPS for op in reachable([tensor.op], producers))


def binary(op: tf.Operation, flow: Dataflow) -> Match:
    require(not any(map(flow.is_noise, op.inputs)), "one operand is random")
    match = Match(KINDS[op.type], tuple(op.inputs), (op,))
    if match.kind in ("minimum", "maximum"):
        return match
    if match.kind != "multiply" and flow.sole_consumer(
        past_identities(match, flow).output, "Softmax"
    ):
        others = [tensor for tensor in op.inputs if not flow.is_activation(tensor)]
        require(all(map(_is_learned, others)), "it adds a mask, whose huge values fit no grid")
    return with_clamps(match, flow)
