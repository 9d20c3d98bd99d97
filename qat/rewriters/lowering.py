"""Rewrites a graph in place to follow its Plan.

New ops are added and readers are pointed at them. What is left of the float layers then has no
reader, and TensorFlow prunes it.
"""

import contextlib
import re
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
from qat.rewriters.moving_statistics import feed_updates
from qat.rewriters.patterns.linear import Linear
from qat.rewriters.phase import Phase
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS, Scale
from qat.rewriters.values import Value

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
    """

    def __init__(
        self,
        plan: Plan,
        phase: Phase,
        backend: Backend,
        kept: Sequence[tf.Tensor] = (),
        on_exit: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor,
    ) -> None:
        self._plan, self._phase, self._backend = plan, phase, backend
        self._kept = {tensor.name for tensor in kept}
        self._values: dict[str, Value] = {}
        self._replacements: dict[str, tf.Tensor] = {}
        self.observations: dict[str, list[Rounded]] = {key: [] for key in plan.range_keys}
        planned = {op for node in plan.nodes for op in node.match.ops}
        # Noted first, as ops that stay in place gain new readers.
        outside = [
            [op for op in n.match.output.consumers() if op not in planned] for n in plan.nodes
        ]

        for tensor, key in plan.entrances:
            with placed_like(tensor.op), _named(key):
                rounded = backend.quantize(tensor, self._grid(tensor))
            self._values[tensor.name] = self._observe(key, tensor, rounded)
        for node, readers in zip(plan.nodes, outside, strict=True):
            output = node.match.output
            with placed_like(output.op), _named(node.key):
                # TF1 batch norm hangs its updates on the next op, which may be one of these.
                controls = [control for op in node.match.ops for control in op.control_inputs]
                value = self._values[output.name] = self._lower(node).after(controls)
                if readers or output.name in self._kept:
                    self._replacements[output.name] = on_exit(value.floats)
                    redirect(readers, output, self._replacements[output.name])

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
        if kind.weighted:
            return self._observe(node.key, match.output, self._layer(node, inputs[0], target))
        if match.kind == "add":
            total = self._backend.add(*self._broadcast(*inputs), target, match.bounds)
            return self._observe(node.key, match.output, total)

        # The other ops stay as they are, between a dequantize and a rounding.
        for tensor, value in zip(match.inputs, inputs, strict=True):
            redirect(match.ops, tensor, value.floats)
        if match.kind == "batch_norm" and match.detail:
            return self._lone_batch_norm(node, inputs[0], target)
        if kind.scale is Scale.SHARED:
            return self._on_shared_grid(node, inputs, target)
        if kind.scale is Scale.OWN:
            return self._observe(
                node.key, match.output, self._backend.quantize(match.output, target)
            )
        if node.final and self._phase.training:
            # Rounding probabilities to 1/256 would wipe out most of a loss's gradient.
            return Value(self._backend, match.output.shape, target, match.output)
        return self._value(match.output, self._backend.quantize(match.output, target))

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
        if match.kind == "identity":
            return inputs[0]
        stretch = max(x.stretch for x in inputs) * (match.detail if match.kind == "dropout" else 1)
        grid = target if stretch == 1 else target.stretched(stretch)
        value = Value(self._backend, match.output.shape, grid, match.output)
        if match.kind == "max_pool" and np.prod(match.detail.size) <= LARGEST_WINDOW:
            edge = self._backend.max_pool(*_padding_itself(inputs[0], match.detail))
            value = Value(self._backend, match.output.shape, edge.grid, edge)
        elif match.kind == "average_pool":
            nudged = _away_from_ties(match.output, grid, np.prod(match.detail.size))
            value = self._value(match.output, self._backend.quantize(nudged, grid))
        elif match.kind == "resize_bilinear":
            value = self._value(match.output, self._backend.quantize(match.output, grid))
        elif match.kind == "pad" and len(match.detail) == 4 and not match.detail[::3].any():
            value.unpadded = inputs[0], tuple(match.detail[1:3].reshape(-1).tolist())
        value.stretch = stretch
        return value

    def _lone_batch_norm(self, node: Node, x: Value, target: Grid) -> Value:
        if x.shape.rank == 4:
            return self._observe(node.key, node.match.output, self._layer(node, x, target))
        pixels = tf.reshape(x.floats, [-1, 1, 1, x.shape[-1]])
        rounded = self._layer(node, Value(self._backend, pixels.shape, x.grid, pixels), target)
        floats = tf.reshape(self._observe(node.key, pixels, rounded).floats, tf.shape(x.floats))
        floats.set_shape(x.shape)
        return Value(self._backend, x.shape, rounded.edge.grid, floats)

    def _layer(self, node: Node, x: Value, target: Grid) -> Rounded:
        match = node.match
        linear: Linear = match.detail
        geometry = linear.convolution
        edge, geometry = (
            (x.edge, geometry) if match.kind == "dense" else _padding_itself(x, geometry)
        )
        layer = replace(
            linear.layer(linear.tensors()),
            convolution=geometry,
            bounds=match.bounds,
            weight_bits=node.options.weight_bits,
            per_channel=node.options.per_channel,
        )
        norm = linear.normalization
        batch_statistics = self._phase.batch_statistics if norm and norm.training else False
        tapped = KINDS[match.kind].weighted and self._is_tapped(node)
        output = self._backend.layer(edge, layer, target, batch_statistics, tapped)
        if norm and norm.training:
            feed_updates(norm, output, batch_statistics)
        if tapped:
            # The float layer's tail stays, fed by the one convolution, for whoever reads it.
            output.convolved.set_shape(linear.convolved.shape)
            self._replacements[linear.convolved.name] = output.convolved
            redirect(linear.convolved.consumers(), linear.convolved, output.convolved)
        return output.rounded

    def _is_tapped(self, node: Node) -> bool:
        """Whether something outside the network, such as a regularizer, reads inside the layer."""
        match, norm = node.match, node.match.detail.normalization
        statistics = (norm.mean.reported, norm.variance.reported) if norm else ()
        start = match.ops.index(match.detail.convolved.op)
        return any(
            tensor.name in self._kept or any(op not in match.ops for op in tensor.consumers())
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
