"""The C++ ops, with their gradients registered."""

import dataclasses
from typing import Any

import tensorflow as tf

from qat.kernels import library
from qat.kernels.interface import Convolution, Window

_CARRIER, _SAVED, _CONVOLVED, _KEPT = 2, 5, 10, 11  # Among an op's outputs.


def ops() -> Any:
    return library.load()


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
    passed = ops().qat_pass_gradient(gradients[_CARRIER], op.outputs[_SAVED], tf.float32)
    return [_shaped_like(op.inputs[0], passed), None]


@tf.RegisterGradient("QatDequantize")
def _dequantize_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    carried = tf.cast(gradient, op.get_attr("G"))
    return [None, None, carried, None]


@tf.RegisterGradient("QatAdd")
def _add_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    passed = ops().qat_pass_gradient(gradients[_CARRIER], op.outputs[_SAVED], op.get_attr("G"))
    return [None, None, passed, None, None, None, passed, None, None]


@tf.RegisterGradient("QatLookUp")
def _look_up_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, _, _, grid, _, code_slopes, _, value_slopes, _ = op.inputs
    carried = ops().qat_look_up_gradient(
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
    carried, by_gains = ops().qat_gate_gradient(gradients[_CARRIER], op.outputs[_SAVED], gains)
    return [None, None, carried, None, _shaped_like(gains, by_gains), None]


@tf.RegisterGradient("QatRowSums")
def _row_sums_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid = op.inputs
    carried = ops().qat_row_sums_gradient(codes, values, gradient, grid, op.get_attr("G"))
    return [None, None, carried, None]


@tf.RegisterGradient("QatRowScale")
def _row_scale_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid, terms, _ = op.inputs
    carried, by_terms = ops().qat_row_scale_gradient(
        codes, values, gradients[_CARRIER], grid, terms, op.outputs[_SAVED]
    )
    return [None, None, carried, None, _shaped_like(terms, by_terms), None]


@tf.RegisterGradient("QatMaxPool")
def _max_pool_gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    codes, values, _, grid = op.inputs
    carried = ops().qat_max_pool_gradient(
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
    carried, *results = ops().qat_layer_gradient(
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
