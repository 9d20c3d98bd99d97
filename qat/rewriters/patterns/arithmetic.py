"""Arithmetic between activations."""

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, require
from qat.rewriters.patterns.activations import with_relu


def add(op: tf.Operation, flow: Dataflow) -> Match:
    require(all(map(flow.is_activation, op.inputs)), "one operand is not an activation")
    return with_relu(Match("add", tuple(op.inputs), (op,)), flow)
