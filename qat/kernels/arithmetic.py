"""The quantized ops' arithmetic in stock TensorFlow: what the native ops are tested against.

Data is codes less their zero point. No function branches on the phase: an inactive grid has scale
1, and selects the unrounded values. Grids come packed. See staging.py for the first argument.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from qat.grid import Grid, weight_grid
from qat.kernels.gradients import with_gradient_of
from qat.kernels.interface import BatchNorm, Bounds, Convolution, Formula, Layer

_CLIPPED = 127


class Rounding(NamedTuple):
    bounds: Bounds
    dtype: tf.DType  # Of the data.
    learns: bool = False


class Result(NamedTuple):
    data: tf.Tensor
    grid: tf.Tensor
    observed: tf.Tensor
    saved: tf.Tensor  # Whether the gradient passes; see `_flagged` for a batch norm's.
    errors: (
        tf.Tensor | None
    )  # Of rounding, in 1/128 of a step, or _CLIPPED above or below the grid.


def _divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """In float32, a compiler may multiply by a constant's reciprocal, which is one bit off."""
    return tf.cast(tf.cast(a, tf.float64) / tf.cast(b, tf.float64), tf.float32)


def rounded(how: Rounding, steps: tf.Tensor, packed: tf.Tensor) -> Result:
    """Applies the activation function to values in units of the grid's scale, and rounds."""
    target = Grid(packed)
    low, high = (bound / target.scale for bound in how.bounds)
    bottom = tf.where(target.active, -target.zero_point, low)
    top = tf.where(target.active, target.top_code - target.zero_point, high)
    clamped = tf.minimum(tf.maximum(steps, low), high)
    code = tf.where(target.active, tf.math.rint(clamped), clamped)
    data, errors = tf.minimum(tf.maximum(code, bottom), top), None
    if how.learns:
        error = tf.math.rint((code - clamped) * 128) + (code - data) * 256
        errors = tf.cast(tf.clip_by_value(error, -_CLIPPED, _CLIPPED), tf.int8)
    passes = (steps > tf.maximum(low, bottom - 0.5)) & (steps < tf.minimum(high, top + 0.5))
    ends = tf.stack([tf.minimum(tf.reduce_min(steps), 0), tf.maximum(tf.reduce_max(steps), 0)])
    # A compiled minimum may drop a NaN, but no sum does.
    grid = target.stretched(tf.where(tf.math.is_finite(tf.reduce_sum(steps)), 1.0, float("nan")))
    observed = tf.minimum(tf.maximum(ends, low), high) * grid.scale
    return Result(tf.cast(data, how.dtype), grid.packed, observed, passes, errors)


def range_gradient(_: None, gradient: tf.Tensor, errors: tf.Tensor, packed: tf.Tensor) -> tf.Tensor:
    real, error = tf.cast(gradient, tf.float32) / Grid(packed).scale, tf.cast(errors, tf.float32)
    factors = [tf.where(tf.abs(error) < _CLIPPED, error / 128, 0.0)]
    factors += [tf.cast(tf.equal(error, end), tf.float32) for end in (_CLIPPED, -_CLIPPED)]
    return Grid(packed).range_gradient(tf.stack([tf.reduce_sum(real * one) for one in factors]))


def quantized(how: Rounding, values: tf.Tensor, target: tf.Tensor) -> Result:
    return rounded(how, values * (1 / Grid(target).scale), target)


def added(
    how: Rounding, data: Sequence[tf.Tensor], grids: Sequence[tf.Tensor], out: tf.Tensor
) -> Result:
    """LiteRT adds with 21-bit multipliers and rounds half up, so near a tie that decides."""
    (a, b), target = (tf.cast(x, tf.float32) for x in data), Grid(out)
    ratios = _divide(tf.stack([Grid(grid).scale for grid in grids]), target.scale)
    total = a * ratios[0] + b * ratios[1]
    largest = tf.reduce_max(ratios)
    active = Grid(grids[0]).active & Grid(grids[1]).active & target.active
    fixed_point = active & (target.top_code < 256) & (largest >= 2.0**-10) & (largest < 2.0**8)
    exponent = tf.bitwise.right_shift(tf.bitcast(largest, tf.int32), 23) - 127
    shift = tf.clip_by_value(20 - exponent, 1, 30)
    unit = tf.bitwise.left_shift(1, shift)
    multipliers = tf.cast(tf.math.rint(ratios * tf.cast(unit, tf.float32)), tf.int32)
    scaled = tf.cast(a, tf.int32) * multipliers[0] + tf.cast(b, tf.int32) * multipliers[1]
    code = tf.cast(tf.bitwise.right_shift(scaled + unit // 2, shift), tf.float32)
    settled = tf.minimum(tf.maximum(total, code - 0.499), code + 0.499)
    return rounded(how, tf.where(fixed_point, settled, total), out)


def passed(
    dtype: tf.DType,
    gradient: tf.Tensor,
    passes: tf.Tensor,
    scales: Sequence[tf.Tensor],
    out: tf.Tensor,
) -> list[tf.Tensor]:
    """The gradients of the addends, or of one real input, which have these `scales`."""
    masked = tf.where(passes, tf.cast(gradient, tf.float32), 0.0)
    return [tf.cast(masked * (scale / Grid(out).scale), dtype) for scale in scales]


def _steps(
    formula: Formula, data: Sequence[tf.Tensor], grids: Sequence[tf.Tensor], out: tf.Tensor
) -> tf.Tensor:
    values = (
        tf.cast(x, tf.float32) * Grid(grid).scale for x, grid in zip(data, grids, strict=True)
    )
    return formula(Grid(out), *values) * (1 / Grid(out).scale)


def applied(
    how: tuple[Formula, Rounding],
    data: Sequence[tf.Tensor],
    grids: Sequence[tf.Tensor],
    out: tf.Tensor,
) -> Result:
    return rounded(how[1], _steps(how[0], data, grids, out), out)._replace(saved=None)


def applied_gradient(
    how: tuple[Formula, Rounding],
    gradient: tf.Tensor,
    data: Sequence[tf.Tensor],
    grids: Sequence[tf.Tensor],
    out: tf.Tensor,
) -> list[tf.Tensor]:
    """Computes the formula again, so that only its compact inputs are kept."""
    steps = _steps(how[0], data, grids, out)
    masked = tf.where(rounded(how[1], steps, out).saved, tf.cast(gradient, tf.float32), 0.0)
    return tf.gradients(steps, list(data), masked, stop_gradients=list(data))


class Weights(NamedTuple):
    """What a layer's parameters come to. All but the codes are per channel."""

    codes: tf.Tensor
    step: tf.Tensor
    sign: tf.Tensor  # This and the next two are the device's epilogue.
    bias_codes: tf.Tensor
    multiplier: tf.Tensor
    offset: tf.Tensor  # The real bias, with the moving statistics folded in.


class LayerSettings(NamedTuple):
    rounding: Rounding
    saved_dtype: tf.DType
    epsilon: float
    unbiased_variance: bool
    weight_bits: int
    per_channel: bool


def weights(
    how: LayerSettings,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    norm: BatchNorm | None,
    source: tf.Tensor,
    target: tf.Tensor,
) -> Weights:
    """Takes the kernel by channel."""
    before, after = Grid(source), Grid(target)
    folded = Layer(Convolution(), kernel, bias, norm, how.epsilon).folded()
    grid = weight_grid(kernel, folded, before.scale, how.weight_bits, how.per_channel)
    rounding = before.active | after.active
    step = tf.where(rounding, grid.step, 1.0)
    codes = with_gradient_of(kernel / step, tf.where(rounding, grid.codes(kernel), kernel))
    return Weights(
        tf.cast(codes, how.rounding.dtype),
        step,
        grid.sign,
        grid.bias_codes(folded, before.scale),
        _divide(before.scale * grid.scale, after.scale),
        tf.cast(folded.bias, tf.float32),
    )


def _bits_of(dtype: tf.DType) -> tf.DType:
    return tf.int16 if dtype == tf.bfloat16 else tf.int32


def _flagged(values: tf.Tensor, flags: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The nearest values of `dtype` whose lowest bit is the flag. None is subnormal."""
    shift = 16 if dtype == tf.bfloat16 else 0
    flag = tf.cast(flags, tf.int32)
    bits = tf.bitcast(values + 1e-30, tf.int32) + (1 - flag) * 2**shift
    even = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, shift), -2)
    stored = tf.bitcast(tf.cast(even + flag, _bits_of(dtype)), dtype)
    return with_gradient_of(tf.cast(values, dtype), stored)


def _flags(saved: tf.Tensor) -> tf.Tensor:
    if saved.dtype == tf.bool:
        return saved
    return tf.bitwise.bitwise_and(tf.bitcast(saved, _bits_of(saved.dtype)), 1) > 0


def _pixels(x: tf.Tensor) -> tuple[list[int], tf.Tensor]:
    """All axes but the channels', and the number of positions along them."""
    return [*range(x.shape.rank - 1)], tf.reduce_prod(tf.cast(tf.shape(x)[:-1], tf.float32))


def _moments(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """In one pass. Measuring from the first pixel keeps that accurate when the mean is large."""
    axes = _pixels(x)[0]
    origin = tf.stop_gradient(tf.reduce_sum(x[(slice(1),) * len(axes)], axes))
    by_row = (tf.reduce_mean(power, axes[-1]) for power in (x - origin, tf.square(x - origin)))
    mean, squares = (tf.reduce_mean(tf.cast(rows, tf.float64), axes[:-1]) for rows in by_row)
    variance = tf.cast(tf.maximum(squares - tf.square(mean), 0), tf.float32)
    return tf.cast(tf.cast(origin, tf.float64) + mean, tf.float32), variance


class Finished(NamedTuple):
    result: Result
    gain: tf.Tensor  # The derivative of batch norm by its input, with the statistics held fixed.
    mean: tf.Tensor | None = None
    variance: tf.Tensor | None = None


def finished(
    how: LayerSettings,
    accumulator: tf.Tensor,
    terms: Weights,
    bias: tf.Tensor | None,
    norm: BatchNorm | None,
    from_batch: tf.Tensor | None,
    source: tf.Tensor,
    target: tf.Tensor,
) -> Finished:
    """Everything after the convolution. `from_batch` is None where it can never be true."""
    before, after = Grid(source), Grid(target)
    unit, gain, offset = before.scale * terms.step, tf.ones_like(terms.step), terms.offset
    as_deployed, shift, mean, variance = before.active & after.active, 0.0, None, None
    if norm is not None:
        gamma, beta, mean, variance = norm
        bias = 0.0 if bias is None else bias
        center, spread = (mean - bias) / unit, variance
        if from_batch is not None:
            average, squares = _moments(accumulator)
            pixels, squares = _pixels(accumulator)[1], squares * tf.square(unit)
            correction = pixels / tf.maximum(pixels - 1, 1) if how.unbiased_variance else 1.0
            center, spread, shift, offset, mean, variance = (
                tf.where(from_batch, *choices)
                for choices in (
                    (average, center),
                    (squares, spread),
                    (-average, shift),
                    (beta, offset),
                    (average * unit + bias, mean),
                    (squares * correction, variance),
                )
            )
            as_deployed &= ~from_batch
        inverse_deviation = tf.math.rsqrt(spread + how.epsilon)
        gain = gamma * inverse_deviation
    # The device has an int32 accumulator and bias, and then one float32 multiply.
    sign, shift, factor, offset = (
        tf.where(as_deployed, *choices)
        for choices in (
            (terms.sign, 1.0),
            (terms.bias_codes, shift),
            (terms.multiplier, unit * gain / after.scale),
            (0.0, offset / after.scale),
        )
    )
    result = rounded(how.rounding, (accumulator * sign + shift) * factor + offset, target)
    if norm is not None:
        normalised = (accumulator - center) * (unit * inverse_deviation)
        result = result._replace(saved=_flagged(normalised, result.saved, how.saved_dtype))
    return Finished(result, gain, mean, variance)


class Unfinished(NamedTuple):
    """The gradients of what `finished` takes."""

    accumulator: tf.Tensor
    bias: tf.Tensor
    gamma: tf.Tensor | None
    beta: tf.Tensor


def finished_gradient(
    dtype: tf.DType,
    gradient: tf.Tensor,
    direct: tf.Tensor | None,
    saved: tf.Tensor,
    gain: tf.Tensor,
    unit: tf.Tensor,
    from_batch: tf.Tensor | None,
    target: tf.Tensor,
) -> Unfinished:
    """`direct` is the gradient of the real convolution, where something else reads that too."""
    axes, pixels = _pixels(gradient)
    real = tf.where(_flags(saved), tf.cast(gradient, tf.float32), 0.0) * (1 / Grid(target).scale)
    beta, gamma = tf.reduce_sum(real, axes), None
    bias = beta * gain
    if saved.dtype != tf.bool:
        normalised = tf.cast(saved, tf.float32)
        gamma = tf.reduce_sum(real * normalised, axes)
        if from_batch is not None:
            share = tf.cast(from_batch, tf.float32) / pixels
            real -= beta * share + normalised * (gamma * share)
            bias = tf.where(from_batch, 0.0, bias)
    accumulator = real * (gain * unit) + (0.0 if direct is None else direct * unit)
    return Unfinished(tf.cast(accumulator, dtype), bias, gamma, beta)
