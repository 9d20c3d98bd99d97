"""Any `Convolution` in stock ops that have a gradient on every device."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.kernels.interface import Convolution


def pad(x: tf.Tensor, top: int, bottom: int, left: int, right: int) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [top, bottom], [left, right], [0, 0]])


def _same_paddings(sizes: Any, kernel: tf.Tensor, geometry: Convolution) -> list[Any]:
    """Before and after, for the rows and for the columns."""
    paddings = []
    for axis, (stride, rate) in enumerate(zip(geometry.strides, geometry.dilations, strict=True)):
        span = (kernel.shape[axis] - 1) * rate + 1
        missing = span - 1 - (sizes[axis] - 1) % stride
        missing = (missing + abs(missing)) // 2 * int(geometry.same_padding)  # Tensor or number.
        paddings.append([missing // 2, missing - missing // 2])
    return paddings


def _plain(
    x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, strides: tuple[int, ...], padding: str
) -> tf.Tensor:
    if geometry.depthwise:
        return tf.nn.depthwise_conv2d(
            x, kernel, [1, *strides, 1], padding, dilations=geometry.dilations
        )

    def convolution(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(x, kernel, strides, padding, dilations=geometry.dilations)

    if x.shape[-1] == kernel.shape[-2] or tf_private.is_compiling():
        return convolution(x, kernel)
    # Only XLA has the gradient of a grouped convolution on the CPU.
    return tf.function(convolution, jit_compile=True, autograph=False)(x, kernel)


def _pads_as_same(x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution) -> bool:
    """As Keras's MobileNets do by hand. SAME saves a copy each way."""
    if geometry.same_padding or not x.shape[1:3].is_fully_defined():
        return False
    same = _same_paddings(x.shape[1:3], kernel, replace(geometry, same_padding=True))
    return geometry.paddings == (*same[0], *same[1])


def _in_one_type(x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, size: Any) -> tf.Tensor:
    padding = "SAME" if geometry.same_padding else "VALID"
    if kernel.shape.rank == 2:
        return tf.matmul(x, kernel) if x.shape.rank == 2 else tf.tensordot(x, kernel, 1)
    if geometry.transposed:
        shape = [tf.shape(x)[0], size[0], size[1], kernel.shape[-1]]
        mirrored = tf.transpose(kernel, [0, 1, 3, 2])
        return tf.nn.conv2d_transpose(x, mirrored, shape, geometry.strides, padding)
    if any(geometry.paddings):
        if _pads_as_same(x, kernel, geometry):
            same = replace(geometry, same_padding=True, paddings=(0, 0, 0, 0))
            return _in_one_type(x, kernel, same, size)
        x = pad(x, *geometry.paddings)
    rows, columns = geometry.strides
    dilated_and_strided = max(geometry.dilations) > 1 and max(rows, columns) > 1
    if not dilated_and_strided and not (geometry.depthwise and rows != columns):
        return _plain(x, kernel, geometry, geometry.strides, padding)

    # TensorFlow has no kernel for these strides, so convolve densely and pick.
    above_and_below, sideways = _same_paddings(tf.shape(x)[1:3], kernel, geometry)
    x = tf.ensure_shape(pad(x, *above_and_below, *sideways), [None, None, None, x.shape[-1]])
    return _plain(x, kernel, geometry, (1, 1), "VALID")[:, ::rows, ::columns]


def _widening(x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, size: Any) -> tf.Tensor:
    """From bfloat16 to float32, in XLA. A stock bfloat16 convolution would round its sums."""
    if kernel.shape.rank == 2:
        return tf_private.widening_product(x, kernel)
    if geometry == Convolution(same_padding=geometry.same_padding) and kernel.shape[:3] == [
        1,
        1,
        x.shape[3],
    ]:
        return tf_private.widening_product(x, kernel[0, 0])
    given, strides, spread = tf.reshape(geometry.paddings, [2, 2]), geometry.strides, (1, 1)
    if geometry.transposed:
        before = tf.shape(kernel)[:2] - 1 - tf.stack(_same_paddings(size, kernel, geometry))[:, 0]
        after = size + tf.shape(kernel)[:2] - 2 - before - (tf.shape(x)[1:3] - 1) * strides
        kernel, paddings = kernel[::-1, ::-1], tf.stack([before, after], 1)
        strides, spread = spread, strides
    else:
        paddings = given + _same_paddings(
            tf.shape(x)[1:3] + tf.reduce_sum(given, 1), kernel, geometry
        )
    if geometry.depthwise:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], 1, -1])
    groups = x.shape[3] // kernel.shape[2]
    return tf_private.widening_convolution(
        x, kernel, strides, paddings, spread, geometry.dilations, groups
    )


def convolve(x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, size: Any) -> tf.Tensor:
    """In float32. `size` is the height and width of a transposed convolution's result."""
    stock = _in_one_type(x, kernel, geometry, size)
    if x.dtype == tf.float32:
        return stock
    result = _widening(x, kernel, geometry, size)
    result.set_shape(stock.shape)  # Nothing else reads the stock op, so it is pruned.
    return result


def convolve_gradients(
    x: tf.Tensor, kernel: tf.Tensor, geometry: Convolution, size: Any, gradient: tf.Tensor
) -> list[tf.Tensor]:
    """Of `x` and of the kernel. They do not read the convolution's result, so that is pruned."""
    sources = tf.identity_n([x, kernel])
    result = _in_one_type(*sources, geometry, size)  # type: ignore[call-arg]
    found = tf.gradients(result, sources, gradient, stop_gradients=sources)
    for one, source in zip(found, sources, strict=True):
        one.set_shape(source.shape)
    return found
