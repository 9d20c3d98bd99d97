"""Rewrites the ops that a Python call adds to the graph being traced."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from qat import tf_private
from qat.ranges import Ranges, across_replicas
from qat.rewriters.dataflow import Dataflow, needed_for
from qat.rewriters.lowering import Lowering, backend_for
from qat.rewriters.phase import inference_phase, training_phase
from qat.rewriters.plan import Plan


class Results(NamedTuple):
    """What a call gives back. Both are nests, whose other leaves pass through."""

    outputs: Any
    extras: Any  # Tensors that are no part of the network, such as regularizers' losses.


_inlining = threading.Lock()
_inlining_before: list[bool] = []


@contextlib.contextmanager
def functions_inlined(inlined: bool) -> Iterator[None]:
    """Inlined tf.functions add their ops to the current graph, where patterns can see them."""
    with _inlining:  # Replicas trace in threads that overlap, and the setting is global.
        _inlining_before.append(tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(inlined)
    try:
        yield
    finally:
        with _inlining:
            tf.config.run_functions_eagerly(_inlining_before.pop())


def symbolic(nest: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if tf.is_symbolic_tensor(leaf)]


def _captured(arguments: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(arguments)
    return [tf.convert_to_tensor(leaf) for leaf in leaves if isinstance(leaf, tf.Tensor)]


def trace(
    call: Callable[[], Results], arguments: Any
) -> tuple[Results, Dataflow, list[tf.Operation]]:
    """Runs `call`, which reads the tensors in the nest `arguments`, and finds the ops it made."""
    graph = tf.compat.v1.get_default_graph()
    inputs = _captured(arguments)
    start = len(graph.get_operations())
    with functions_inlined(True):
        results = call()
    region = graph.get_operations()[start:]
    outputs = symbolic(results.outputs)
    return results, Dataflow(needed_for(outputs, region), inputs, outputs), region


def after_backward(
    tensors: Sequence[tf.Tensor], action: Callable[[], list[tf.Operation]]
) -> list[tf.Tensor]:
    """Copies of `tensors` whose gradient also runs `action`, which a forward pass never does."""

    @tf.custom_gradient
    def identity(*values: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        def backward(*gradients: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies(action()):
                return [None if g is None else tf.identity(g) for g in gradients]

        return list(values), backward

    return tf.nest.flatten(identity(*tensors))


def _from_outside(region: list[tf.Operation], results: list[tf.Tensor]) -> list[tf.Tensor]:
    inside = set(region)
    used = [*(tensor for op in region for tensor in op.inputs), *results]
    return list({t.name: t for t in used if t.op not in inside and t.dtype.is_floating}.values())


def call_rewritten(
    call: Callable[[], Results],
    arguments: Any,
    planner: Callable[[Dataflow], Plan],
    ranges: Ranges,
    training: bool,
) -> Results:
    """`call`, quantized. The backward pass of a training call updates the ranges."""
    _captured(arguments)  # While tapes still see it, or they would lose a watched eager input.
    with tf_private.hidden_from_tapes() as variables_read:
        results, flow, region = trace(call, arguments)
        plan = planner(flow)
        keys = plan.range_keys
        table, step = ranges.read(keys), tf.convert_to_tensor(ranges.step)
        phase = (training_phase if training else inference_phase)(plan, table, step)
        old = {tensor.name: tensor for tensor in symbolic(results) if tensor.dtype.is_floating}
        sources = _from_outside(region, list(old.values()))
        with tf.name_scope("qat"):
            lowering = Lowering(plan, phase, backend_for(plan), list(old.values()))
        new = [lowering.resolve(tensor) for tensor in old.values()]
        if training:
            observed = across_replicas(lowering.observed())
            new = after_backward(new, lambda: ranges.commit(keys, table, observed))
        else:
            new = tf.identity_n(new)  # A tape needs outputs that are neither inputs nor the same.
        variables = variables_read()

    tf_private.record_on_tapes(new, sources, variables)
    by_name = dict(zip(old, new, strict=True))
    return tf.nest.map_structure(
        lambda leaf: by_name.get(leaf.name, leaf) if tf.is_symbolic_tensor(leaf) else leaf, results
    )
