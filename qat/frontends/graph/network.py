"""Finds the network in a graph that also holds input pipelines, losses and summaries."""

import re
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from qat.rewriters.dataflow import (
    KERNEL_OPS,
    VARIABLE_OPS,
    Dataflow,
    inputs_first,
    producers,
    reachable,
    skip_identities,
)
from qat.rewriters.keys import CONSTANT
from qat.rewriters.patterns.batch_norm import FUSED

_LAYER_OPS = frozenset({"BatchToSpaceND", "BiasAdd", "Add", "AddV2", "Relu", "Relu6", *FUSED})
_LEADING_OPS = frozenset({"Identity", "Pad", "SpaceToBatchND"})
_CLONE_SCOPE = re.compile(r"^(clone|tower|gpu|replica)_?\d*/", re.IGNORECASE)


def without_clone_scope(name: str) -> str:
    return _CLONE_SCOPE.sub("", name)


def variable_behind(kernel: tf.Tensor) -> tf.Operation:
    """The first variable that a kernel is computed from, or None."""
    for op in reachable([kernel.op], producers):
        if op.type == "ReadVariableOp":
            return skip_identities(op.inputs[0]).op
        if op.type in VARIABLE_OPS:
            return op
    return None


class GraphNames:
    """Clones share their variables, so a variable's name is the same in all of them."""

    def weight_key(self, kernel: tf.Tensor) -> str:
        variable = variable_behind(kernel)
        return variable.name if variable else CONSTANT

    def path(self, op: tf.Operation) -> str:
        name = without_clone_scope(op.name)
        return name.rpartition("/")[0] or name


def _without_observers(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """Drops the ops that serve only summaries and assignments, so that they end no fusion."""
    readers = defaultdict(list)
    for op in ops:
        for tensor in op.inputs:
            readers[tensor.op].append(op)
    observers: set[tf.Operation] = set()
    for op in reversed(ops):
        # tf.custom_gradient, as in swish, leaves an unread copy of its result behind.
        is_unread_copy = op.type == "Identity" and not readers[op]
        if (
            (is_unread_copy and any(one.type == "IdentityN" for one in readers[op.inputs[0].op]))
            or op.type.endswith("Summary")
            or op.type.startswith("Assign")
            or (
                op.type not in KERNEL_OPS | _LAYER_OPS
                and readers[op]
                and observers.issuperset(readers[op])
            )
        ):
            observers.add(op)
    return [op for op in ops if op not in observers]


def _start_of(x: tf.Tensor, ops: set[tf.Operation]) -> tf.Tensor:
    """Goes no further back than the padding, so that a script can still feed its named input."""
    start = x
    while x.op in ops and x.op.type in _LEADING_OPS:
        x, is_padding = x.op.inputs[0], x.op.type != "Identity"
        start = x if is_padding else start
    return start


def _has_kernel(op: tf.Operation, weights: Dataflow) -> bool:
    return op.type in KERNEL_OPS and len(op.inputs) > 1 and weights.is_parameter(op.inputs[1])


def find_network(ops: Sequence[tf.Operation], scope: str | None = None) -> Dataflow:
    """It begins at the first kernels, or the padding before them; so preprocessing stays float."""
    given = set(ops)
    # A TF1 cond adds its switches after the ops that read them.
    ops = _without_observers(inputs_first(ops, lambda op: [p for p in producers(op) if p in given]))
    weights = Dataflow(ops, inputs=())
    if scope:
        prefix = scope.rstrip("/") + "/"
        ops = [
            op
            for op in ops
            if op.name.startswith(prefix)
            or without_clone_scope(op.name).startswith(prefix)
            or any(map(weights.is_parameter, op.outputs))
        ]
    kernels = [op for op in ops if _has_kernel(op, weights) and variable_behind(op.inputs[1])]
    inside = set(ops)
    starts = [
        _start_of(op.inputs[2 * (op.type == "Conv2DBackpropInput")], inside) for op in kernels
    ]
    return Dataflow(ops, starts)
