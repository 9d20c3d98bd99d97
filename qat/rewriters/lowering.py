"""Rewrites a graph in place to follow its Plan.

New ops are added and readers are pointed at them. What is left of the float layers then has no
reader, and TensorFlow prunes it.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import tensorflow as tf

from qat.grid import INT8_OFFSET, Grid
from qat.kernels.choice import choose_backend
from qat.kernels.interface import LARGEST_WINDOW, Backend, Convolution, Edge, Rounded, Window
from qat.ranges import widest
from qat.rewriters.editing import redirect
from qat.rewriters.match import Match
from qat.rewriters.moving_statistics import feed_updates
from qat.rewriters.patterns.activations import Curve
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.patterns.scaling import LayerNorm
from qat.rewriters.phase import Phase
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS, Scale
from qat.rewriters.values import Value
from qat.rewriters.views import Move, applied

Geometry = TypeVar("Geometry", Convolution, Window)


def backend_for(plan: Plan) -> Backend:
    return choose_backend(plan.config, plan.nodes[0].match.ops[0].device)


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
        backend: Backend,
        kept: Sequence[tf.Tensor] = (),
        on_exit: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor,
        watch: Callable[[tf.Tensor, Value], Value] = lambda tensor, value: value,
    ) -> None:
        self._plan, self._phase, self._backend = plan, phase, backend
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

        for tensor, key, weight in plan.entrances:
            with placed_like(tensor.op), _named(key):
                rounded = backend.quantize(tensor, self._grid(tensor))
                value = self._value(tensor, rounded)
                if weight is None:
                    self.observations[key].append(rounded)
                self._values[tensor.name] = watch(tensor, value)
        for node in plan.nodes:
            output = node.match.output
            with placed_like(output.op), _named(node.key):
                # TF1 batch norm hangs its updates on the next op, which may be one of these.
                controls = [control for op in node.match.ops for control in op.control_inputs]
                value = self._values[output.name] = watch(output, self._lower(node).after(controls))
                if outside[output.name] or output.name in self._kept:
                    self._replacements[output.name] = on_exit(value.floats)
                    redirect(outside[output.name], output, self._replacements[output.name])
        for match in (layer.match for layer in plan.layers):
            if self._keeps_its_ops(match):
                for tensor in match.inputs:
                    with placed_like(match.output.op):
                        redirect(match.ops, tensor, self._values[tensor.name].floats)

    def _keeps_its_ops(self, match: Match) -> bool:
        """Whether the graph's own ops may still run: for the plan, or for a reader of their values."""
        if isinstance(match.detail, Linear) and match.detail.kernel is not None:
            return False
        return _in_place(match) or match.output.name in self._kept or match in self._read_inside

    def resolve(self, tensor: tf.Tensor) -> tf.Tensor:
        """What stands for one of the `kept` tensors now."""
        return self._replacements.get(tensor.name, tensor)

    def observed(self) -> tf.Tensor:
        """This run's [low, high] for each of the plan's range keys."""
        seen = self.observations.values()
        return tf.stack([widest([one.observed for one in some]) for some in seen])

    def _grid(self, tensor: tf.Tensor) -> Grid:
        return self._phase.grids[self._plan.quantizers[tensor.name]]

    def _value(self, like: tf.Tensor, rounded: Rounded) -> Value:
        return Value(self._backend, like.shape, rounded.edge.grid, rounded.edge)

    def _observe(self, key: str, like: tf.Tensor, rounded: Rounded) -> Value:
        self.observations[key].append(rounded)
        return self._value(like, rounded)

    def _lower(self, node: Node) -> Value:
        match, kind = node.match, KINDS[node.match.kind]
        inputs = [self._values[tensor.name] for tensor in match.inputs]
        target = self._grid(match.output)
        if isinstance(match.detail, Linear):
            return self._observe(node.key, match.output, self._layer(node, inputs[0], target))
        if match.kind == "add":
            total = self._backend.add(*self._broadcast(*inputs), target, match.bounds)
            return self._observe(node.key, match.output, total)
        if kind.scale is Scale.SHARED:
            return self._on_shared_grid(node, inputs, target)
        result = _computed(match, inputs, target)
        if kind.scale is Scale.OWN:
            rounded = self._backend.quantize(result, target, match.bounds)
            return self._observe(node.key, match.output, rounded)
        if node.final and self._phase.training and match.kind != "l2_norm":
            # Rounding probabilities to 1/256 would wipe out most of a loss's gradient.
            return Value(self._backend, match.output.shape, target, result)
        return self._value(match.output, self._backend.quantize(result, target))

    def _broadcast(self, a: Value, b: Value) -> tuple[Edge, Edge]:
        """Sizes that are unknown on both sides count as equal; the op checks them."""
        if a.shape.as_list() == b.shape.as_list():
            return a.edge, b.edge
        shape = tf.broadcast_dynamic_shape(tf.shape(a.floats), tf.shape(b.floats))
        first, second = (
            self._backend.quantize(tf.broadcast_to(x.floats, shape), x.grid).edge for x in (a, b)
        )
        return first, second

    def _on_shared_grid(self, node: Node, inputs: list[Value], target: Grid) -> Value:
        match = node.match
        if _is_no_op(match):
            return inputs[0]
        stretch = max(x.stretch for x in inputs) * (match.detail if match.kind == "dropout" else 1)
        grid = target if stretch == 1 else target.stretched(stretch)
        if match.kind == "max_pool" and np.prod(match.detail.size) <= LARGEST_WINDOW:
            edge = self._backend.max_pool(*_padding_itself(inputs[0], match.detail))
            value = Value(self._backend, match.output.shape, edge.grid, edge)
        elif match.kind in ("average_pool", "resize_bilinear"):
            result = _computed(match, inputs, grid)
            if match.kind == "average_pool":
                result = _away_from_ties(result, grid, np.prod(match.detail.size))
            value = self._value(match.output, self._backend.quantize(result, grid))
        else:
            value = Value(self._backend, match.output.shape, grid, _computed(match, inputs, grid))
        pads = match.detail if match.kind == "pad" else None
        if pads is not None and len(pads) == 4 and not pads[::3].any():
            value.unpadded = inputs[0], tuple(pads[1:3].reshape(-1).tolist())
        value.stretch = stretch
        return value

    def _layer(self, node: Node, x: Value, target: Grid) -> Rounded:
        match = node.match
        linear: Linear = match.detail
        if match.kind in ("dense", "transposed_conv"):
            edge, geometry = x.edge, linear.convolution
        else:
            edge, geometry = _padding_itself(x, linear.convolution)
        layer = replace(
            linear.layer(linear.tensors()),
            convolution=geometry,
            bounds=match.bounds,
            weight_bits=node.options.weight_bits,
            per_channel=node.options.per_channel,
            output_size=linear.output_size(match.output),
        )
        norm = linear.normalization
        batch_statistics = self._phase.batch_statistics if norm and norm.training else False
        tapped = linear in self._tapped
        output = self._backend.layer(edge, layer, target, batch_statistics, tapped)
        if norm and norm.training:
            feed_updates(norm, output, batch_statistics)
        if tapped:
            # The float layer's tail stays, fed by the one convolution, for whoever reads it.
            output.convolved.set_shape(match.output.shape)
            convolved = applied(linear.to_convolved, output.convolved)
            self._replacements[linear.convolved.name] = convolved
            redirect(linear.convolved.consumers(), linear.convolved, convolved)
        return output.rounded


def _outside_readers(plan: Plan) -> dict[str, list[tf.Operation]]:
    """Those of each node's output that do not take it from the plan."""
    taking = defaultdict(set)
    for layer in plan.layers:
        for tensor in layer.match.inputs:
            taking[tensor.name].update(layer.match.ops)
    outputs = (node.match.output for node in plan.nodes)
    return {x.name: [op for op in x.consumers() if op not in taking[x.name]] for x in outputs}


def _is_no_op(match: Match) -> bool:
    return match.kind == "identity" and not match.detail


def _in_place(match: Match) -> bool:
    rebuilt = isinstance(match.detail, Curve | Move | Linear | LayerNorm) or match.kind == "add"
    return not (rebuilt or KINDS[match.kind].compute or _is_no_op(match))


def _is_read(match: Match) -> bool:
    inner = (tensor for op in match.ops[:-1] for tensor in op.outputs)
    return any(op not in match.ops for tensor in inner for op in tensor.consumers())


def _computed(match: Match, inputs: list[Value], target: Grid) -> tf.Tensor:
    """The op's result before rounding. Where the table has no formula, the graph's own ops give it."""
    floats = [x.floats for x in inputs]
    if isinstance(match.detail, Curve):
        return match.detail(floats[0], target)
    if isinstance(match.detail, Move):
        return match.detail(floats[0])
    compute = KINDS[match.kind].compute
    return compute(match.detail, *floats) if compute else match.output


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


def _padding_itself(x: Value, geometry: Geometry) -> tuple[Edge, Geometry]:
    """Saves the copy that a pad in front of the op would make."""
    if x.unpadded is None or any(geometry.paddings):
        return x.edge, geometry
    return x.unpadded[0].edge, replace(geometry, paddings=x.unpadded[1])


def _away_from_ties(average: tf.Tensor, grid: Grid, window: int) -> tf.Tensor:
    """LiteRT's average pool rounds a tie away from int8's 0, which is not the real 0."""
    side = tf.sign(average / grid.scale + grid.zero_point - INT8_OFFSET)
    nudge = tf.where(grid.active, grid.scale * (0.25 / window), 0.0)
    return average + tf.stop_gradient(side * nudge)
