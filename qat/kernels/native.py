"""The C++ ops as a Backend, with their gradients. cc/op_definitions.cc describes an edge's data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat.grid import Grid
from qat.kernels import arithmetic, library
from qat.kernels.arithmetic import Rounding
from qat.kernels.formulas import Centering, Curve, Mean, Product, UnitLength
from qat.kernels.gradients import with_gradient
from qat.kernels.interface import (
    UNBOUNDED,
    Bounds,
    Convolution,
    Edge,
    Formula,
    Layer,
    LayerOutput,
    Rounded,
    Window,
    common_grid,
)
from qat.kernels.staging import staged

_CARRIER, _SAVED, _CONVOLVED, _KEPT = 2, 5, 10, 11  # Among an op's outputs.


def _ops() -> Any:
    return library.load()


def _rounding(
    op: Any, target: Grid, bounds: Bounds, *inputs: Any, **attributes: Any
) -> tuple[Rounded, Any]:
    """Runs an op that rounds. Also returns all its outputs."""
    outputs = op(*inputs, target.packed, **bounds._asdict(), learns=target.learns, **attributes)
    codes, values, carrier, grid, observed = outputs[:5]
    grid.set_shape([4])
    if target.learns:

        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            sums = _ops().qat_range_gradient(gradient, outputs.errors)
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
    sums = _ops().qat_row_sums(*x.data, x.grid.packed)
    sums.set_shape([*x.shape[:-1], 2])
    return tf.unstack(sums, axis=-1)


def _scale_rows(x: Edge, terms: list[tf.Tensor], target: Grid, bounds: Bounds) -> Rounded:
    """`terms` is the factors and the offsets."""
    inputs = *x.data, x.grid.packed, tf.stack(terms, -1)
    return _rounding(_ops().qat_row_scale, target, bounds, *inputs)[0]


@dataclasses.dataclass(frozen=True)
class Native:
    gradient_dtype: tf.DType
    compact: bool = False  # Whether a kernel's gradient may come from a rounded copy of values.

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        return _rounding(_ops().qat_quantize, target, bounds, values, G=self.gradient_dtype)[0]

    def dequantize(self, x: Edge) -> tf.Tensor:
        values = _ops().qat_dequantize(*x.data, x.grid.packed)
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
            return _rounding(_ops().qat_gate, target, bounds, *x.data, x.grid.packed, gains)[0]
        if isinstance(formula, Mean) and formula.axes == (1, 2) and x.shape.rank == 4:
            means = _ops().qat_pixel_means(*x.data, x.grid.packed).means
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
        return _rounding(_ops().qat_look_up, target, UNBOUNDED, *x.data, x.grid.packed, *tables)[0]

    def move(self, inputs: Sequence[Edge], forward: Any, backward: Any) -> Edge:
        codes, values, carriers = zip(*(x.data for x in inputs), strict=True)
        (carrier,) = with_gradient(carriers[:1], carriers, backward)
        moved = forward(*codes), tf.stop_gradient(forward(*values)), carrier
        return Edge(moved, common_grid(inputs))

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        addends = (*a.data, a.grid.packed, *b.data, b.grid.packed)
        return _rounding(_ops().qat_add, target, bounds, *addends)[0]

    def max_pool(self, x: Edge, window: Window) -> Edge:
        return Edge(_ops().qat_max_pool(*x.data, x.grid.packed, **vars(window))[:3], x.grid)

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
            _ops().qat_layer,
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


def _shaped_like(tensor: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    if tf.is_symbolic_tensor(gradient):
        gradient.set_shape(tensor.shape)
    return gradient


def _is_absent(gradient: tf.Tensor | None) -> bool:
    """tf.gradients may fill in zeros for an output that nothing differentiable reads."""
    return gradient is None or gradient.op.type == "ZerosLike"


def _attributes(op: tf.Operation, geometry: type) -> dict[str, Any]:
    return {field.name: op.get_attr(field.name) for field in dataclasses.fields(geometry)}


@tf.RegisterGradient("QatQuantize")
def _quantize_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    passed = _ops().qat_pass_gradient(gradients[_CARRIER], op.outputs[_SAVED], tf.float32)
    return [_shaped_like(op.inputs[0], passed), None]


@tf.RegisterGradient("QatDequantize")
def _dequantize_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    carried = tf.cast(gradient, op.get_attr("G"))
    return [None, None, carried, None]


@tf.RegisterGradient("QatAdd")
def _add_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    passed = _ops().qat_pass_gradient(gradients[_CARRIER], op.outputs[_SAVED], op.get_attr("G"))
    return [None, None, passed, None, None, None, passed, None, None]


@tf.RegisterGradient("QatLookUp")
def _look_up_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, _, _, grid, _, code_slopes, _, value_slopes, _ = op.inputs
    carried = _ops().qat_look_up_gradient(
        codes, value_slopes, gradients[_CARRIER], grid, code_slopes
    )
    return [None, None, carried, *[None] * 6]


@tf.RegisterGradient("QatPixelMeans")
def _pixel_means_gradient(op: tf.Operation, gradient: tf.Tensor, _: Any) -> list[tf.Tensor | None]:
    shape = op.outputs[1]
    each = tf.cast(gradient / tf.cast(shape[1] * shape[2], tf.float32), op.get_attr("G"))
    return [None, None, tf.broadcast_to(each[:, None, None], shape), None]


@tf.RegisterGradient("QatGate")
def _gate_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    gains = op.inputs[4]
    carried, by_gains = _ops().qat_gate_gradient(gradients[_CARRIER], op.outputs[_SAVED], gains)
    return [None, None, carried, None, _shaped_like(gains, by_gains), None]


@tf.RegisterGradient("QatRowSums")
def _row_sums_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid = op.inputs
    carried = _ops().qat_row_sums_gradient(codes, values, gradient, grid, op.get_attr("G"))
    return [None, None, carried, None]


@tf.RegisterGradient("QatRowScale")
def _row_scale_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid, terms, _ = op.inputs
    carried, by_terms = _ops().qat_row_scale_gradient(
        codes, values, gradients[_CARRIER], grid, terms, op.outputs[_SAVED]
    )
    return [None, None, carried, None, _shaped_like(terms, by_terms), None]


@tf.RegisterGradient("QatMaxPool")
def _max_pool_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid = op.inputs
    carried = _ops().qat_max_pool_gradient(
        codes, values, gradients[_CARRIER], grid, op.outputs[3], **_attributes(op, Window)
    )
    return [None, None, carried, None]


@tf.RegisterGradient("QatLayer")
def _layer_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    *parameters, _, _, batch_statistics, output_size, _ = op.inputs[4:]
    codes, values, grid = op.outputs[_KEPT : _KEPT + 3]
    direct = gradients[_CONVOLVED]
    if not op.get_attr("expose_convolved") or _is_absent(direct):
        direct = tf.constant([])
    main = gradients[_CARRIER]
    if _is_absent(main):
        main = tf.zeros_like(op.outputs[_SAVED])
    carried, *results = _ops().qat_layer_gradient(
        codes,
        values,
        main,
        grid,
        parameters[0],
        op.outputs[_SAVED],
        *op.outputs[8:10],
        batch_statistics,
        direct,
        output_size,
        weight_bits=op.get_attr("weight_bits"),
        **_attributes(op, Convolution),
    )
    by_parameter = [
        None if parameter.shape == [0] else _shaped_like(parameter, result)
        for parameter, result in zip(parameters, results, strict=True)
    ]
    return [None, None, carried, None, *by_parameter, *[None] * 5]


def _no_second_order(op: tf.Operation, *gradients: tf.Tensor) -> None:
    raise LookupError("the native op has no second-order gradient; use backend='portable'")


for _name in ("Pass", "Range", "LookUp", "Gate", "RowSums", "RowScale", "Layer", "MaxPool"):
    tf.RegisterGradient(f"Qat{_name}Gradient")(_no_second_order)
