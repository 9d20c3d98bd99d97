"""Any `Convolution` in stock ops that have a gradient on every device."""

from typing import Any

import tensorflow as tf

from qat.kernels.interface import Convolution


def pad(x: tf.Tensor, top: int, bottom: int, left: int, right: int) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [top, bottom], [left, right], [0, 0]])


def _convolve(
    x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, strides: tuple[int, ...], padding: str
) -> tf.Tensor:
    if geometry.depthwise:
        return tf.nn.depthwise_conv2d(
            x, kernel, [1, *strides, 1], padding, dilations=geometry.dilations
        )

    def convolution(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(x, kernel, strides, padding, dilations=geometry.dilations)

    if x.shape[-1] == kernel.shape[-2]:
        return convolution(x, kernel)
    # Only XLA has the gradient of a grouped convolution on the CPU.
    return tf.function(convolution, jit_compile=True, autograph=False)(x, kernel)


def convolve(
    x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, output_size: Any = ()
) -> tf.Tensor:
    if geometry.transposed:
        shape = [tf.shape(x)[0], output_size[0], output_size[1], kernel.shape[-1]]
        padding = "SAME" if geometry.same_padding else "VALID"
        mirrored = tf.transpose(kernel, [0, 1, 3, 2])
        return tf.nn.conv2d_transpose(x, mirrored, shape, geometry.strides, padding)
    if kernel.shape.rank == 2:
        return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, 1)
    if any(geometry.paddings):
        x = pad(x, *geometry.paddings)
    rows, columns = geometry.strides
    dilated_and_strided = max(geometry.dilations) > 1 and max(rows, columns) > 1
    if not dilated_and_strided and not (geometry.depthwise and rows != columns):
        padding = "SAME" if geometry.same_padding else "VALID"
        return _convolve(x, kernel, geometry, geometry.strides, padding)

    # TensorFlow has no kernel for these strides, so convolve densely and pick.
    if geometry.same_padding:
        paddings = []
        for axis, (stride, rate) in enumerate(
            zip(geometry.strides, geometry.dilations, strict=True)
        ):
            span = (kernel.shape[axis] - 1) * rate + 1
            missing = tf.maximum(span - 1 - (tf.shape(x)[axis + 1] - 1) % stride, 0)
            paddings += [missing // 2, missing - missing // 2]
        x = tf.ensure_shape(pad(x, *paddings), [None, None, None, x.shape[-1]])
    return _convolve(x, kernel, geometry, (1, 1), "VALID")[:, ::rows, ::columns]
