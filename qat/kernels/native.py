"""The C++ ops as a Backend, with their gradients. cc/op_definitions.cc describes an edge's data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat.grid import Grid
from qat.kernels import library
from qat.kernels.interface import (
    UNBOUNDED,
    Bounds,
    Convolution,
    Edge,
    Layer,
    LayerOutput,
    Rounded,
    Window,
)

_CARRIER, _SAVED = 2, 5  # Among an op's outputs.


def _ops() -> Any:
    return library.load()


def _rounded(outputs: Sequence[tf.Tensor]) -> Rounded:
    return Rounded(Edge(outputs[:3], Grid(outputs[3])), outputs[4])


class Native:
    def __init__(self, gradient_dtype: str) -> None:
        self._gradient_dtype = tf.as_dtype(gradient_dtype)

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        return _rounded(_ops().qat_quantize(values, target.packed, *bounds, self._gradient_dtype))

    def dequantize(self, x: Edge) -> tf.Tensor:
        return _ops().qat_dequantize(*x.data, x.grid.packed)

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        addends = (*a.data, a.grid.packed, *b.data, b.grid.packed)
        return _rounded(_ops().qat_add(*addends, target.packed, *bounds))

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
        outputs = _ops().qat_layer(
            *x.data,
            x.grid.packed,
            layer.kernel,
            absent if layer.bias is None else layer.bias,
            *(layer.batch_norm or [absent] * 4),
            batch_statistics,
            tf.convert_to_tensor(layer.output_size, tf.int32),
            target.packed,
            **vars(layer.convolution),
            **layer.bounds._asdict(),
            weight_bits=layer.weight_bits,
            per_channel=layer.per_channel,
            epsilon=layer.epsilon,
            unbiased_variance=layer.unbiased_variance,
            expose_convolved=expose_convolved,
        )
        return LayerOutput(_rounded(outputs), outputs.mean, outputs.variance, outputs.convolved)


def _shaped_like(tensor: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    if tf.is_symbolic_tensor(gradient):
        gradient.set_shape(tensor.shape)
    return gradient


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


@tf.RegisterGradient("QatMaxPool")
def _max_pool_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid = op.inputs
    carried = _ops().qat_max_pool_gradient(
        codes, values, gradients[_CARRIER], grid, op.outputs[3], **_attributes(op, Window)
    )
    return [None, None, carried, None]


@tf.RegisterGradient("QatLayer")
def _layer_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid, *parameters, _, _, batch_statistics, output_size, _ = op.inputs
    # tf.gradients fills in zeros for an output that nothing differentiable reads.
    direct = gradients[-1]
    if not op.get_attr("expose_convolved") or direct.op.type == "ZerosLike":
        direct = tf.constant([])
    main = gradients[_CARRIER]
    if main.op.type == "ZerosLike":  # Of the empty carrier.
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


for _name in ("QatPassGradient", "QatLayerGradient", "QatMaxPoolGradient"):
    tf.RegisterGradient(_name)(_no_second_order)
