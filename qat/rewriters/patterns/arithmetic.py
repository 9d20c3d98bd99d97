"""Arithmetic between two tensors."""

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import AFTER_THE_NETWORK, Match, require
from qat.rewriters.patterns.activations import with_clamps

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
    return with_clamps(match, flow)
