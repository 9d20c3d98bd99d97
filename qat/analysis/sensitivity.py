"""How much each layer's rounding moves the model's outputs.

One backward pass of the float model, from a random direction in its outputs, gives every value's
influence. The influence squared, times the value's rounding error squared, is its expected part in
the outputs' squared error. That takes the errors as small and independent.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.frontends.pieces import cut
from qat.frontends.program import Program
from qat.grid import Grid, weight_grid
from qat.ranges import NO_RANGES
from qat.rewriters.dataflow import producers, reachable
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.phase import grids, observing_phase
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS, Scale
from qat.rewriters.values import Value
from qat.rewriters.views import applied

WIDTHS = range(2, 9)


class Sensitivity(NamedTuple):
    """Squared errors of the outputs, as shares of the outputs' own variance."""

    activations: dict[str, float]  # By the name of each tensor that is rounded.
    weights: dict[str, dict[int, float]]  # By the layer's key, for each of the WIDTHS.


def _rounding_error(values: tf.Tensor, grid: Grid) -> tf.Tensor:
    codes = tf.math.rint(values / grid.scale)
    return (
        tf.clip_by_value(codes, -grid.zero_point, grid.top_code - grid.zero_point) * grid.scale
        - values
    )


def _results(plan: Plan) -> list[tf.Tensor]:
    """The last integer tensors, but for probabilities, whose logits say more."""
    kernels = [node.match for node in plan.layers if KINDS[node.match.kind].weighted]
    inner = set(reachable((tensor.op for match in kernels for tensor in match.inputs), producers))
    last = [node.match for node in plan.layers if node.match.ops[-1] not in inner]
    last = [match for match in last if not plan.quantizers[match.output.name].fixed]
    read = {tensor.name for match in last for tensor in match.inputs}
    return [match.output for match in last if match.output.name not in read]


def _weight_errors(node: Node, squares: tf.Tensor, values: dict, input_scale: tf.Tensor) -> dict:
    layer = node.match.detail.layer(values)
    kernel, folded = layer.kernel_by_channel(), layer.folded()
    squares = tf.reshape(applied(node.match.detail.kernel_view, squares), kernel.shape)
    errors = {}
    for bits in WIDTHS:
        clipped = layer.at_width(bits, node.options.per_channel).kernel_by_channel()
        grid = weight_grid(clipped, folded, input_scale, bits, node.options.per_channel)
        rounded = grid.codes(clipped) * grid.step * tf.abs(grid.sign)
        errors[bits] = float(tf.reduce_sum(squares * tf.square(rounded - kernel)))
    return errors


def measure(program: Program, batches: Iterable[Sequence[np.ndarray]]) -> Sensitivity:
    if not program.ranges.any_observed():
        raise QatError(f"the model has no ranges yet: {NO_RANGES}")
    wrapped, traced = program.wrapped()
    plan, count = traced.plan, len(tf.nest.flatten(program.input_specs))
    rounding = {
        n.match.output.name for n in plan.nodes if KINDS[n.match.kind].scale is not Scale.SHARED
    }
    rounding |= {entrance.tensor.name for entrance in plan.entrances}
    layers = [
        n for n in plan.nodes if isinstance(n.match.detail, Linear) and KINDS[n.match.kind].weighted
    ]
    floats: dict[str, tf.Tensor] = {}

    def watch(tensor: tf.Tensor, value: Value) -> Value:
        floats[tensor.name] = tf.identity(value.floats)
        return Value(value.shape, value.grid, floats[tensor.name])

    ranges = program.ranges.read(plan.range_keys).numpy()
    with wrapped.graph.as_default():
        table = tf.constant(ranges)
        backend, real = backends_for(plan, exact_floats=True), grids(plan, table, True)
        Lowering(plan, observing_phase(plan, table), backend, watch=watch)
        results = [floats[tensor.name] for tensor in _results(plan)]
        seed = tf.compat.v1.placeholder(tf.int32, [])
        directions = [
            tf.random.stateless_normal(tf.shape(y), [seed, i]) for i, y in enumerate(results)
        ]
        names = [name for name in floats if name in rounding]
        sources = [*map(floats.get, names), *(node.match.detail.kernel for node in layers)]
        gradients = tf.gradients(results, sources, directions, unconnected_gradients="zero")
        squares = [tf.square(tf.convert_to_tensor(gradient)) for gradient in gradients]
        errors = [
            tf.reduce_sum(square * tf.square(_rounding_error(floats[n], real[plan.quantizers[n]])))
            for n, square in zip(names, squares, strict=False)
        ]
        variance = tf.add_n([tf.reduce_sum(tf.square(y - tf.reduce_mean(y))) for y in results])
        fetches = [variance, tf.stack(errors), *squares[len(names) :]]
        scales = [real[plan.quantizers[node.match.inputs[0].name]].scale for node in layers]
    run, totals = cut(wrapped, [*wrapped.inputs[:count], seed], fetches), None
    for index, batch in enumerate(batches):
        found = run(*map(tf.constant, batch), tf.constant(index))
        totals = found if totals is None else list(map(tf.add, totals, found))
    if totals is None:
        raise QatError("the data is empty")
    unit = max(float(totals[0]), 1e-30)
    values, scales = cut(wrapped, [], [[node.match.detail.tensors() for node in layers], scales])()
    return Sensitivity(
        dict(zip(names, (totals[1].numpy() / unit).tolist(), strict=True)),
        {
            node.key: _weight_errors(node, total / unit, *more)
            for node, total, *more in zip(layers, totals[2:], values, scales, strict=True)
        },
    )
