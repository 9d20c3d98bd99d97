"""Rewrites the ops that a Python call adds to the graph being traced."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends import sparsity
from qat.frontends.collection import collector_paused
from qat.frontends.inlining import functions_inlined
from qat.kernels.choice import stock_ops_only
from qat.kernels.gradients import with_gradient
from qat.ranges import NO_RANGES, Ranges, across_replicas
from qat.rewriters.dataflow import Dataflow, needed_for
from qat.rewriters.learning import learning_phase
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.phase import inference_phase, training_phase
from qat.rewriters.plan import Plan


class Results(NamedTuple):
    """What a call gives back. Both are nests, whose other leaves pass through."""

    outputs: Any
    extras: Any  # Tensors that are no part of the network, such as regularizers' losses.


_tracing = contextvars.ContextVar("tracing", default=False)


def is_tracing() -> bool:
    """Whether the ops made now will be planned, so that a call inside must stay as it is."""
    return _tracing.get()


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
    start, token = len(graph.get_operations()), _tracing.set(True)
    try:
        with functions_inlined(True):
            results = call()
    finally:
        _tracing.reset(token)
    region = graph.get_operations()[start:]
    outputs = symbolic(results.outputs)
    return results, Dataflow(needed_for(outputs, region), inputs, outputs), region


def after_backward(
    tensors: Sequence[tf.Tensor], action: Callable[[], list[tf.Operation]]
) -> list[tf.Tensor]:
    """Copies of `tensors` whose gradient also runs `action`, which a forward pass never does."""

    def backward(*gradients: tf.Tensor) -> list[tf.Tensor]:
        with tf.control_dependencies(action()):
            return [None if g is None else tf.identity(g) for g in gradients]

    return with_gradient(tensors, tensors, backward)


def _from_outside(region: list[tf.Operation], results: list[tf.Tensor]) -> list[tf.Tensor]:
    inside = set(region)
    used = [*(tensor for op in region for tensor in op.inputs), *results]
    return list({t.name: t for t in used if t.op not in inside and t.dtype.is_floating}.values())


def _as_tensor(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


@dataclass(frozen=True, eq=False)
class Rewriter:
    """`call(args, kwargs)`, quantized. The backward pass of a `training` call is a step."""

    call: Callable[[Any, dict[str, Any]], Results]
    planner: Callable[[Dataflow], Plan]
    ranges: Ranges
    config: Config
    training: bool

    def __call__(self, args: Any, kwargs: Any, traces: dict[Any, Any], key: Hashable) -> Results:
        """Only a graph can be rewritten, so an eager call goes through `traces[key]`."""
        args, kwargs = tf.nest.map_structure(_as_tensor, (args, kwargs))
        if not tf.executing_eagerly():
            return self.in_graph(args, kwargs)
        if key not in traces:
            # A new object each time, or TensorFlow would take all models for one that retraces.
            body = tf_private.not_autographed(functools.partial(self.in_graph))
            traces[key] = tf.function(body)
        try:
            with functions_inlined(False):  # Even if the user runs functions eagerly.
                return traces[key](args, kwargs)
        except tf.errors.InvalidArgumentError as error:
            if NO_RANGES not in error.message:
                raise
            raise QatError(f"the model has no ranges yet: {NO_RANGES}") from None

    @tf_private.not_autographed
    def in_graph(self, args: Any, kwargs: dict[str, Any]) -> Results:
        ranges = self.ranges
        _captured((args, kwargs))  # While tapes see it, or they would lose a watched eager input.
        with collector_paused(), tf_private.hidden_from_tapes() as variables_read:
            results, flow, region = trace(lambda: self.call(args, kwargs), (args, kwargs))
            plan = self.planner(flow)
            if not plan.has_kernels:
                raise QatError(f"this call has no layer that qat can quantize.\n{plan}")
            keys = plan.range_keys
            table, step = ranges.read(keys), tf.convert_to_tensor(ranges.step)
            phase = (training_phase if self.training else inference_phase)(plan, table, step)
            old = {tensor.name: tensor for tensor in symbolic(results) if tensor.dtype.is_floating}
            sources = _from_outside(region, list(old.values()))
            if self.training:
                # It gets a gradient as a source here, or as a function's input if eager.
                sources.append(table)
                phase = learning_phase(plan, phase, ranges, table, step, [table])
            for_export = not self.training and tf_private.is_making_concrete()
            with tf.name_scope("qat"), stock_ops_only(for_export):
                lowering = Lowering(plan, phase, backends_for(plan), list(old.values()))
            new = [lowering.resolve(tensor) for tensor in old.values()]
            if self.training:
                observed = across_replicas(lowering.observed())
                # Read again: where one loss calls a model twice, each commit builds on the last.
                new = after_backward(
                    new, lambda: ranges.commit(keys, ranges.read(keys), observed, step, phase.held)
                )
            else:
                new = tf.identity_n(new)  # A tape needs outputs that are no inputs and differ.
            variables = variables_read()

        if self.config.keep_zeros and not (for_export or tf_private.is_saving()):
            sparsity.keep_zeros(region, variables)
        tf_private.record_on_tapes(new, sources, variables)
        by_name = dict(zip(old, new, strict=True))
        return tf.nest.map_structure(
            lambda leaf: by_name.get(leaf.name, leaf) if tf.is_symbolic_tensor(leaf) else leaf,
            results,
        )
