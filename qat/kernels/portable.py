"""The quantized ops in stock TensorFlow: the definition that the native ops are tested against.

An edge's data is a float32 tensor of codes less their zero point. No op branches on the phase:
an inactive grid has scale 1, and selects the unrounded values. Unlike the native ops, these
also take a mix of active and inactive grids.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from qat.grid import Grid, weight_grid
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
from qat.kernels.shared_functions import shared
from qat.kernels.stock_convolution import convolve, pad


def _with_gradient_of(surrogate: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(value) + (surrogate - tf.stop_gradient(surrogate))


def _divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """In float32, a compiler may multiply by a constant's reciprocal, which is one bit off."""
    return tf.cast(tf.cast(a, tf.float64) / tf.cast(b, tf.float64), tf.float32)


def _round(steps: tf.Tensor, packed: tf.Tensor, bounds: Bounds) -> tuple[tf.Tensor, ...]:
    """Applies the activation function to values in units of the grid's scale, and rounds."""
    fixed, target = tf.stop_gradient(steps), Grid(packed)
    low, high = bounds.low / target.scale, bounds.high / target.scale
    clamped = tf.clip_by_value(fixed, low, high)
    code = tf.math.rint(clamped)
    clipped = tf.clip_by_value(code, -target.zero_point, target.top_code - target.zero_point)
    passes = (fixed > low) & (fixed < high) & (tf.equal(code, clipped) | ~target.active)
    zero = steps - fixed  # Carries the gradient, and is NaN where `steps` is not finite.
    data = tf.where(target.active, clipped, clamped) + tf.where(passes, zero, 0.0)
    grid = target.stretched(1 + tf.reduce_sum(tf.stop_gradient(zero)))
    extremes = [tf.minimum(tf.reduce_min(clamped), 0), tf.maximum(tf.reduce_max(clamped), 0)]
    return data, grid.packed, tf.stack(extremes) * grid.scale


class _Terms(NamedTuple):
    """What a layer's parameters come to. All but the codes are per channel."""

    codes: tf.Tensor
    unit: tf.Tensor  # The real value of 1 in the accumulator.
    factor: tf.Tensor  # This and the next fold in the moving statistics.
    offset: tf.Tensor
    sign: tf.Tensor  # This and the next two are the device's epilogue.
    bias_codes: tf.Tensor
    multiplier: tf.Tensor


def _terms(parameters: dict[str, Any], source: tf.Tensor, target: tf.Tensor) -> _Terms:
    """Takes a Layer's fields, with the kernel by channel, and packed grids."""
    layer, before, after = Layer(Convolution(), **parameters), Grid(source), Grid(target)
    kernel, folded = layer.kernel, layer.folded()
    weights = weight_grid(kernel, folded, before.scale, layer.weight_bits, layer.per_channel)
    rounding = before.active | after.active
    step = tf.where(rounding, weights.step, 1.0)
    return _Terms(
        _with_gradient_of(kernel / step, tf.where(rounding, weights.codes(kernel), kernel)),
        before.scale * step,
        tf.cast(folded.factor, tf.float32),
        tf.cast(folded.bias, tf.float32),
        weights.sign,
        weights.bias_codes(folded, before.scale),
        _divide(before.scale * weights.scale, after.scale),
    )


class Portable:
    def __init__(self, share_functions: bool = False) -> None:
        """Shared functions make a large TF1 graph several times smaller, and quicker to build."""
        wrap = shared if share_functions else lambda function: function
        self._terms, self._rounding = wrap(_terms), wrap(_round)

    def _round(self, steps: tf.Tensor, target: Grid, bounds: Bounds) -> Rounded:
        data, packed, observed = self._rounding(steps, target.packed, bounds)
        data.set_shape(steps.shape)
        return Rounded(Edge(tf.identity(data, "codes"), Grid(packed)), observed)

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        return self._round(values * (1 / target.scale), target, bounds)

    def dequantize(self, x: Edge) -> tf.Tensor:
        return x.data * x.grid.scale

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        """LiteRT adds with 21-bit multipliers and rounds half up, so near a tie that decides."""
        ratios = _divide(tf.stack([a.grid.scale, b.grid.scale]), target.scale)
        total = a.data * ratios[0] + b.data * ratios[1]
        largest = tf.reduce_max(ratios)
        active = a.grid.active & b.grid.active & target.active
        fixed_point = active & (target.top_code < 256) & (largest >= 2.0**-10) & (largest < 2.0**8)
        exponent = tf.bitwise.right_shift(tf.bitcast(largest, tf.int32), 23) - 127
        shift = tf.clip_by_value(20 - exponent, 1, 30)
        unit = tf.bitwise.left_shift(1, shift)
        multipliers = tf.cast(tf.math.rint(ratios * tf.cast(unit, tf.float32)), tf.int32)
        scaled = sum(tf.cast(x.data, tf.int32) * multipliers[i] for i, x in enumerate((a, b)))
        code = tf.cast(tf.bitwise.right_shift(scaled + unit // 2, shift), tf.float32)
        settled = tf.where(fixed_point, tf.clip_by_value(total, code - 0.499, code + 0.499), total)
        return self._round(_with_gradient_of(total, settled), target, bounds)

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
        names = ("bias", "batch_norm", "epsilon", "weight_bits", "per_channel")
        parameters = {name: getattr(layer, name) for name in names}
        terms = self._terms(
            parameters | {"kernel": layer.kernel_by_channel()}, x.grid.packed, target.packed
        )
        accumulator = convolve(
            x.data,
            tf.reshape(terms.codes, layer.kernel.shape),
            layer.convolution,
            layer.output_size,
        )

        # The real output is (accumulator - center) * unit * factor + offset.
        unit, factor, offset = terms.unit, terms.factor, terms.offset
        center, mean, variance = tf.zeros_like(unit), None, None
        if layer.batch_norm is not None:
            gamma, beta, mean, variance = layer.batch_norm
            if batch_statistics is not False:
                average, spread = tf.nn.moments(accumulator, [*range(accumulator.shape.rank - 1)])
                spread *= tf.square(unit)
                pixels = tf.cast(
                    tf.size(accumulator, tf.int64) // accumulator.shape[-1], tf.float32
                )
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
            deployed = (accumulator * terms.sign + terms.bias_codes) * terms.multiplier
            as_deployed = x.grid.active & target.active & tf.logical_not(batch_statistics)
            steps = _with_gradient_of(steps, tf.where(as_deployed, deployed, steps))
        return LayerOutput(
            self._round(steps, target, layer.bounds), mean, variance, accumulator * unit
        )
