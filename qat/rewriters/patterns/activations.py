"""Activation functions."""

from dataclasses import replace

import tensorflow as tf

from qat.kernels.interface import RELU, RELU6
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.match import Match, single
from qat.rewriters.patterns.operands import past_identities

_CLAMPS = {"Relu": RELU, "Relu6": RELU6}


def with_relu(match: Match, flow: Dataflow) -> Match:
    """Fuses a ReLU that follows, as LiteRT does."""
    ahead = past_identities(match, flow)
    op = flow.sole_consumer(ahead.output, *_CLAMPS)
    return ahead.extended(op, kind="relu", bounds=_CLAMPS[op.type]) if op else match


def relu(op: tf.Operation, flow: Dataflow) -> Match:
    return replace(single("relu", op), bounds=_CLAMPS[op.type])


def softmax(op: tf.Operation, flow: Dataflow) -> Match:
    return single("softmax", op)


def sigmoid(op: tf.Operation, flow: Dataflow) -> Match:
    return single("sigmoid", op)
