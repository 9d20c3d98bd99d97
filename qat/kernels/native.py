"""The C++ ops as a Backend. cc/op_definitions.cc describes an edge's data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat.grid import Grid
from qat.kernels import arithmetic
from qat.kernels.arithmetic import Rounding
from qat.kernels.differentiable import ops
from qat.kernels.formulas import Centering, Curve, Mean, Product, UnitLength
from qat.kernels.gradients import with_gradient
from qat.kernels.interface import (
    UNBOUNDED,
    Bounds,
    Edge,
    Formula,
    Layer,
    LayerOutput,
    Rounded,
    Window,
    common_grid,
)
from qat.kernels.staging import staged


def _rounding(
    op: Any, target: Grid, bounds: Bounds, *inputs: Any, **attributes: Any
) -> tuple[Rounded, Any]:
    """Runs an op that rounds. Also returns all its outputs."""
    outputs = op(*inputs, target.packed, **bounds._asdict(), learns=target.learns, **attributes)
    codes, values, carrier, grid, observed = outputs[:5]
    grid.set_shape([4])
    if target.learns:

        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            sums = ops().qat_range_gradient(gradient, outputs.errors)
            return [gradient, target.range_gradient(sums)]

        (carrier,) = with_gradient([carrier], [carrier, target.packed], backward)
    return Rounded(Edge((codes, values, carrier), Grid(grid)), observed), outputs


def _tables(
    curve: Curve, values: tf.Tensor, source: tf.Tensor, target: tf.Tensor
) -> list[tf.Tensor]:
    """The results and slopes for all codes, and for the values of an inactive grid."""
    before, after = Grid(source), Grid(target)
    levels = (tf.range(256.0) - before.zero_point) * before.scale
    by_code, by_value = curve(after, levels), curve.smooth(values)
    passes = arithmetic.quantized(Rounding(UNBOUNDED, tf.float32), by_code, target).saved
    code_slopes = tf.where(passes, tf.gradients(by_code, levels)[0], 0.0)
    return [by_code, code_slopes, by_value * before.scale, tf.gradients(by_value, values)[0]]


def _are_gains(small: Edge, x: Edge) -> bool:
    """Whether `small` has one number for each image and channel of `x`."""
    known = x.shape.rank == 4 and x.shape[3] and x.shape[1:3] != [1, 1]
    return bool(known) and small.shape == [x.shape[0], 1, 1, x.shape[3]]


def _row_sums(x: Edge) -> list[tf.Tensor]:
    """Of the squares and of the values."""
    sums = ops().qat_row_sums(*x.data, x.grid.packed)
    sums.set_shape([*x.shape[:-1], 2])
    return tf.unstack(sums, axis=-1)


def _scale_rows(x: Edge, terms: list[tf.Tensor], target: Grid, bounds: Bounds) -> Rounded:
    """`terms` is the factors and the offsets."""
    inputs = *x.data, x.grid.packed, tf.stack(terms, -1)
    return _rounding(ops().qat_row_scale, target, bounds, *inputs)[0]


@dataclasses.dataclass(frozen=True)
class Native:
    gradient_dtype: tf.DType
    compact: bool = False  # Whether a kernel's gradient may come from a rounded copy of values.

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        return _rounding(ops().qat_quantize, target, bounds, values, G=self.gradient_dtype)[0]

    def dequantize(self, x: Edge) -> tf.Tensor:
        values = ops().qat_dequantize(*x.data, x.grid.packed)
        values.set_shape(x.shape)
        return values

    def apply(
        self, formula: Formula, inputs: Sequence[Edge], target: Grid, bounds: Bounds = UNBOUNDED
    ) -> Rounded:
        x, last = inputs[0], inputs[-1]
        if isinstance(formula, Curve):
            return self._look_up(formula, x, target)
        if isinstance(formula, Product) and (_are_gains(x, last) or _are_gains(last, x)):
            x, small = (x, last) if _are_gains(last, x) else (last, x)
            gains = tf.reshape(self.dequantize(small), [-1, x.shape[3]])
            return _rounding(ops().qat_gate, target, bounds, *x.data, x.grid.packed, gains)[0]
        if isinstance(formula, Mean) and formula.axes == (1, 2) and x.shape.rank == 4:
            means = ops().qat_pixel_means(*x.data, x.grid.packed).means
            return self.quantize(
                means[:, None, None] if formula.keep_dims else means, target, bounds
            )
        if (
            x.shape.rank
            and x.shape[-1]
            and (rounded := self._by_row(formula, x, last, target, bounds))
        ):
            return rounded
        return self.quantize(formula(target, *map(self.dequantize, inputs)), target, bounds)

    def _by_row(
        self, formula: Formula, x: Edge, last: Edge, target: Grid, bounds: Bounds
    ) -> Rounded | None:
        """The parts of a layer norm."""
        if formula == Mean((x.shape.rank - 1,), True):
            return self.quantize(_row_sums(x)[1][..., None] / float(x.shape[-1]), target, bounds)
        if isinstance(formula, UnitLength):
            factors = formula.factor(_row_sums(x)[0])
            return _scale_rows(x, [factors, tf.zeros_like(factors)], target, bounds)
        if isinstance(formula, Centering):
            offsets = -tf.squeeze(self.dequantize(last), -1)
            return _scale_rows(x, [tf.ones_like(offsets), offsets], target, bounds)
        return None

    def _look_up(self, curve: Curve, x: Edge, target: Grid) -> Rounded:
        values = tf.stop_gradient(x.data[1])
        values.set_shape([None] * x.shape.rank)
        tables = map(tf.stop_gradient, staged(_tables, curve, values, x.grid.packed, target.packed))
        return _rounding(ops().qat_look_up, target, UNBOUNDED, *x.data, x.grid.packed, *tables)[0]

    def move(self, inputs: Sequence[Edge], forward: Any, backward: Any) -> Edge:
        codes, values, carriers = zip(*(x.data for x in inputs), strict=True)
        (carrier,) = with_gradient(carriers[:1], carriers, backward)
        moved = forward(*codes), tf.stop_gradient(forward(*values)), carrier
        return Edge(moved, common_grid(inputs))

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        addends = (*a.data, a.grid.packed, *b.data, b.grid.packed)
        return _rounding(ops().qat_add, target, bounds, *addends)[0]

    def max_pool(self, x: Edge, window: Window) -> Edge:
        return Edge(ops().qat_max_pool(*x.data, x.grid.packed, **vars(window))[:3], x.grid)

    def layer(
        self,
        x: Edge,
        layer: Layer,
        target: Grid,
        batch_statistics: tf.Tensor | bool,
        expose_convolved: bool = False,
    ) -> LayerOutput:
        absent = tf.constant([])
        rounded, outputs = _rounding(
            ops().qat_layer,
            target,
            layer.bounds,
            *x.data,
            x.grid.packed,
            layer.kernel,
            absent if layer.bias is None else layer.bias,
            *(layer.batch_norm or [absent] * 4),
            batch_statistics,
            tf.convert_to_tensor(layer.output_size, tf.int32),
            **vars(layer.convolution),
            weight_bits=layer.weight_bits,
            per_channel=layer.per_channel,
            epsilon=layer.epsilon,
            unbiased_variance=layer.unbiased_variance,
            expose_convolved=expose_convolved,
            compact=self.compact,
        )
        return LayerOutput(rounded, outputs.mean, outputs.variance, outputs.convolved)
