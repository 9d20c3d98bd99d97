"""The quantized ops in stock TensorFlow: the definition that the native ops are tested against.

An edge's data is a float32 tensor of codes less their zero point. No op branches on the phase:
an inactive grid has scale 1, and selects the unrounded values. Unlike the native ops, these
also take a mix of active and inactive grids.
"""

import tensorflow as tf

from qat.grid import Grid, weight_grid
from qat.kernels.interface import UNBOUNDED, Bounds, Edge, Layer, LayerOutput, Rounded, Window
from qat.kernels.stock_convolution import convolve, pad


def _with_gradient_of(surrogate: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(value) + (surrogate - tf.stop_gradient(surrogate))


def _divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """In float32, a compiler may multiply by a constant's reciprocal, which is one bit off."""
    return tf.cast(tf.cast(a, tf.float64) / tf.cast(b, tf.float64), tf.float32)


def _round(steps: tf.Tensor, target: Grid, bounds: Bounds) -> Rounded:
    """Applies the activation function to values in units of the target's scale, and rounds."""
    fixed = tf.stop_gradient(steps)
    low, high = bounds.low / target.scale, bounds.high / target.scale
    clamped = tf.clip_by_value(fixed, low, high)
    code = tf.math.rint(clamped)
    clipped = tf.clip_by_value(code, -target.zero_point, target.top_code - target.zero_point)
    passes = (fixed > low) & (fixed < high) & (tf.equal(code, clipped) | ~target.active)
    zero = steps - fixed  # Carries the gradient, and is NaN where `steps` is not finite.
    data = tf.add(tf.where(target.active, clipped, clamped), tf.where(passes, zero, 0.0), "codes")
    grid = target.stretched(1 + tf.reduce_sum(tf.stop_gradient(zero)))
    extremes = [tf.minimum(tf.reduce_min(clamped), 0), tf.maximum(tf.reduce_max(clamped), 0)]
    return Rounded(Edge(data, grid), tf.stack(extremes) * grid.scale)


class Portable:
    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        return _round(values * (1 / target.scale), target, bounds)

    def dequantize(self, x: Edge) -> tf.Tensor:
        return x.data * x.grid.scale

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        """LiteRT adds with 21-bit multipliers and rounds half up, so near a tie that decides."""
        ratios = _divide(tf.stack([a.grid.scale, b.grid.scale]), target.scale)
        total = a.data * ratios[0] + b.data * ratios[1]
        largest = tf.reduce_max(ratios)
        active = a.grid.active & b.grid.active & target.active
        fixed_point = active & (largest >= 2.0**-10) & (largest < 2.0**8)
        exponent = tf.bitwise.right_shift(tf.bitcast(largest, tf.int32), 23) - 127
        shift = tf.clip_by_value(20 - exponent, 1, 30)
        unit = tf.bitwise.left_shift(1, shift)
        multipliers = tf.cast(tf.math.rint(ratios * tf.cast(unit, tf.float32)), tf.int32)
        scaled = sum(tf.cast(x.data, tf.int32) * multipliers[i] for i, x in enumerate((a, b)))
        code = tf.cast(tf.bitwise.right_shift(scaled + unit // 2, shift), tf.float32)
        settled = tf.where(fixed_point, tf.clip_by_value(total, code - 0.499, code + 0.499), total)
        return _round(_with_gradient_of(total, settled), target, bounds)

    def max_pool(self, x: Edge, window: Window) -> Edge:
        padding = "SAME" if window.same_padding else "VALID"
        padded = pad(x.data, *window.paddings) if any(window.paddings) else x.data
        return Edge(tf.nn.max_pool2d(padded, window.size, window.strides, padding), x.grid)

    def layer(
        self,
        x: Edge,
        layer: Layer,
        target: Grid,
        batch_statistics: tf.Tensor | bool,
        expose_convolved: bool = False,
    ) -> LayerOutput:
        """Convolves once, with the codes of the unfolded kernel, and folds in the epilogue."""
        kernel, folded = layer.kernel_by_channel(), layer.folded()
        weights = weight_grid(kernel, folded, x.grid.scale, layer.weight_bits, layer.per_channel)
        rounding = x.grid.active | target.active
        step = tf.where(rounding, weights.step, 1.0)
        codes = tf.where(rounding, weights.codes(kernel), kernel)
        codes = tf.reshape(_with_gradient_of(kernel / step, codes), layer.kernel.shape)
        accumulator = convolve(x.data, codes, layer.convolution)
        unit = x.grid.scale * step

        # The real output is (accumulator - center) * unit * factor + offset.
        factor, offset = (tf.cast(part, tf.float32) for part in folded)
        center, mean, variance = tf.zeros_like(unit), None, None
        if layer.batch_norm is not None:
            gamma, beta, mean, variance = layer.batch_norm
            if batch_statistics is not False:
                average, spread = tf.nn.moments(accumulator, [*range(accumulator.shape.rank - 1)])
                spread *= tf.square(unit)
                pixels = tf.cast(tf.size(accumulator, tf.int64) // unit.shape[0], tf.float32)
                correction = pixels / tf.maximum(pixels - 1, 1) if layer.unbiased_variance else 1.0
                center, factor, offset, mean, variance = (
                    tf.where(batch_statistics, *choices)
                    for choices in (
                        (average, center),
                        (gamma * tf.math.rsqrt(spread + layer.epsilon), factor),
                        (beta, offset),
                        (average * unit + (0.0 if layer.bias is None else layer.bias), mean),
                        (spread * correction, variance),
                    )
                )
        steps = (accumulator - center) * (unit * factor / target.scale) + offset / target.scale

        if batch_statistics is not True:
            # What the device computes: an int32 accumulator and bias, then one float32 multiply.
            biased = accumulator * weights.sign + weights.bias_codes(folded, x.grid.scale)
            deployed = biased * _divide(x.grid.scale * weights.scale, target.scale)
            as_deployed = x.grid.active & target.active & tf.logical_not(batch_statistics)
            steps = _with_gradient_of(steps, tf.where(as_deployed, deployed, steps))
        return LayerOutput(_round(steps, target, layer.bounds), mean, variance, accumulator * unit)
