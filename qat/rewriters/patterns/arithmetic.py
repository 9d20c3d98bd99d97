"""Arithmetic between two tensors."""

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, is_learned
from qat.rewriters.match import AFTER_THE_NETWORK, Match, require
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


def binary(op: tf.Operation, flow: Dataflow) -> Match:
    require(not any(map(flow.is_noise, op.inputs)), "one operand is random")
    require(not any(flow.decodes(op, tensor) for tensor in op.inputs), AFTER_THE_NETWORK)
    match = Match(KINDS[op.type], tuple(op.inputs), (op,))
    if match.kind in ("minimum", "maximum"):
        return match
    if match.kind != "multiply" and flow.sole_consumer(
        past_identities(match, flow).output, "Softmax"
    ):
        others = [tensor for tensor in op.inputs if not flow.is_activation(tensor)]
        require(all(map(is_learned, others)), "it adds a mask, whose huge values fit no grid")
    return with_clamps(match, flow)
