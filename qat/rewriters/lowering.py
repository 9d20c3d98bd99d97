"""Rewrites a graph in place to follow its Plan.

New ops are added and readers are pointed at them. What is left of the float layers then has no
reader, and TensorFlow prunes it.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import tensorflow as tf

from qat.grid import Grid
from qat.kernels.choice import choose_backend, runs_on_cpu
from qat.kernels.interface import Backend, Rounded
from qat.ranges import widest
from qat.rewriters import steps
from qat.rewriters.editing import redirect
from qat.rewriters.match import Match
from qat.rewriters.moving_statistics import feed_updates
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.phase import Phase
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS, Scale
from qat.rewriters.values import Value
from qat.rewriters.views import applied

Backends = Callable[[str], Backend]  # By the device of the ops that are replaced.


def backends_for(plan: Plan, exact_floats: bool = False) -> Backends:
    fixed_sizes = all(
        node.match.output.shape[1:].is_fully_defined()
        for node in plan.nodes
        if node.match.output.shape.rank
    )
    return functools.cache(
        lambda device: choose_backend(plan.config, runs_on_cpu(device), fixed_sizes, exact_floats)
    )


def placed_like(op: tf.Operation) -> contextlib.AbstractContextManager[object]:
    return op.graph.device(op.device) if op.device else contextlib.nullcontext()


def _named(key: str) -> contextlib.AbstractContextManager[object]:
    return tf.name_scope(re.sub(r"[^A-Za-z0-9_./-]", "_", key))


class Lowering:
    """Does the rewrite when constructed.

    `kept` are tensors that the caller will `resolve`. Every quantized tensor that is kept or has
    readers outside the plan goes through `on_exit`. A key has one observation for each clone.
    `watch` sees each tensor of the plan with its value, and returns the value to go on with.
    """

    def __init__(
        self,
        plan: Plan,
        phase: Phase,
        backends: Backends,
        kept: Sequence[tf.Tensor] = (),
        on_exit: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor,
        watch: Callable[[tf.Tensor, Value], Value] = lambda tensor, value: value,
    ) -> None:
        self._plan, self._phase = plan, phase
        widths = (min(n.options.weight_bits, n.options.activation_bits) for n in plan.nodes)
        self._hastens = plan.config.hasten_batch_norm and min(widths) < 8
        self._kept = {tensor.name for tensor in kept}
        self._values: dict[str, Value] = {}
        self._replacements: dict[str, tf.Tensor] = {}
        self.observations: dict[str, list[Rounded]] = {key: [] for key in plan.range_keys}
        # Noted first, as ops that stay in place gain new readers.
        outside = _outside_readers(plan)
        self._tapped = {
            layer.match.detail for layer in plan.layers if _is_tapped(layer.match, self._kept)
        }
        self._read_inside = {layer.match for layer in plan.layers if _is_read(layer.match)}

        readers = {x.name: node.match.output.op for node in plan.nodes for x in node.match.inputs}
        for tensor, key, weight in plan.entrances:
            with placed_like(readers[tensor.name]), _named(key):
                backend = backends(readers[tensor.name].device)
                rounded = backend.quantize(tensor, self._grid(tensor))
                value = Value.of_edge(tensor.shape, backend, rounded.edge)
                if weight is None:
                    self.observations[key].append(rounded)
                self._values[tensor.name] = watch(tensor, value)
        for node in plan.nodes:
            output = node.match.output
            with placed_like(output.op), _named(node.key):
                # TF1 batch norm hangs its updates on the next op, which may be one of these.
                controls = [control for op in node.match.ops for control in op.control_inputs]
                value = self._lower(node, backends(output.op.device)).after(controls)
                value = self._values[output.name] = watch(output, value)
                if outside[output.name] or output.name in self._kept:
                    self._replacements[output.name] = on_exit(value.floats)
                    redirect(outside[output.name], output, self._replacements[output.name])
        for match in (layer.match for layer in plan.layers):
            if self._keeps_its_ops(match):
                for tensor in match.inputs:
                    with placed_like(match.output.op):
                        redirect(match.ops, tensor, self._values[tensor.name].floats)

    def _keeps_its_ops(self, match: Match) -> bool:
        """Whether the graph's own ops may still run: for the plan, or for another reader."""
        if isinstance(match.detail, Linear) and match.detail.kernel is not None:
            return False
        return (
            steps.may_stay_in_place(match)
            or match.output.name in self._kept
            or match in self._read_inside
        )

    def resolve(self, tensor: tf.Tensor) -> tf.Tensor:
        """What stands for one of the `kept` tensors now."""
        return self._replacements.get(tensor.name, tensor)

    def observed(self) -> tf.Tensor:
        """This run's [low, high] for each of the plan's range keys."""
        seen = self.observations.values()
        return tf.stack([widest([one.observed for one in some]) for some in seen])

    def _grid(self, tensor: tf.Tensor) -> Grid:
        return self._phase.grids[self._plan.quantizers[tensor.name]]

    def _lower(self, node: Node, backend: Backend) -> Value:
        match, scale = node.match, KINDS[node.match.kind].scale
        inputs = [self._values[tensor.name] for tensor in match.inputs]
        target = self._grid(match.output)
        if scale is Scale.SHARED:
            return steps.on_shared_grid(backend, match, inputs, target)
        if scale is Scale.FIXED and node.final and self._phase.training and match.kind != "l2_norm":
            # Rounding probabilities to 1/256 would wipe out most of a loss's gradient.
            return Value(match.output.shape, target, steps.unrounded(match, inputs, target))
        if isinstance(match.detail, Linear):
            rounded = self._layer(node, backend, inputs[0], target)
        else:
            rounded = steps.rounded(backend, match, inputs, target)
        if scale is Scale.OWN:
            self.observations[node.key].append(rounded)
        return Value.of_edge(match.output.shape, backend, rounded.edge)

    def _layer(self, node: Node, backend: Backend, x: Value, target: Grid) -> Rounded:
        linear: Linear = node.match.detail
        norm = linear.normalization
        batch_statistics = self._phase.batch_statistics if norm and norm.training else False
        output = steps.layer(backend, node, x, target, batch_statistics, linear in self._tapped)
        if norm and norm.training:
            feed_updates(norm, output, batch_statistics, target.active if self._hastens else None)
        if linear in self._tapped:
            # The float layer's tail stays, fed by the one convolution, for whoever reads it.
            output.convolved.set_shape(node.match.output.shape)
            convolved = applied(linear.to_convolved, output.convolved)
            self._replacements[linear.convolved.name] = convolved
            redirect(linear.convolved.consumers(), linear.convolved, convolved)
        return output.rounded


def _outside_readers(plan: Plan) -> dict[str, list[tf.Operation]]:
    """Those of each node's output that do not take it from the plan."""
    taking: dict[str, set[tf.Operation]] = defaultdict(set)
    for layer in plan.layers:
        for tensor in layer.match.inputs:
            taking[tensor.name].update(layer.match.ops)
    outputs = (node.match.output for node in plan.nodes)
    return {x.name: [op for op in x.consumers() if op not in taking[x.name]] for x in outputs}


def _is_read(match: Match) -> bool:
    inner = (tensor for op in match.ops[:-1] for tensor in op.outputs)
    return any(op not in match.ops for tensor in inner for op in tensor.consumers())


def _is_tapped(match: Match, kept: set[str]) -> bool:
    """Whether something outside the network, such as a regularizer, reads inside the layer."""
    if not isinstance(match.detail, Linear) or match.detail.kernel is None:
        return False
    norm = match.detail.normalization
    statistics = (norm.mean.reported, norm.variance.reported) if norm else ()
    start = match.ops.index(match.detail.convolved.op)
    return any(
        tensor.name in kept or any(op not in match.ops for op in tensor.consumers())
        for tensor in (op.outputs[0] for op in match.ops[start:-1])
        if not any(tensor is statistic for statistic in statistics)
    )
