"""From ranges and weights to scales, zero points and integers: the one definition.

Training, evaluation and export all call these functions. Per-channel arithmetic is done in
float64, so that the float32 results do not depend on how a compiler arranges it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import tensorflow as tf

SMALLEST_RANGE = 1e-12
SMALLEST_WEIGHT_SCALE = 1e-12
LARGEST_BIAS = 2.0**30  # Leaves half of int32 to the accumulator.
# By width, in a channel's root mean square. A little beyond the least squared error trains best.
WEIGHT_REACH = {2: 1.5, 3: 2.2, 4: 2.5}
INT8_OFFSET = 128  # A code is this much above the int8 that LiteRT stores.


@dataclass(frozen=True, eq=False)
class Grid:
    """The values scale * (code - zero_point), for the codes 0 to top_code.

    An inactive grid rounds nothing. A NaN scale marks a tensor that held a NaN or an infinity.
    """

    packed: tf.Tensor  # [scale, zero_point, top_code, active]
    learns: bool = False  # Then an op that rounds to it gives `packed` a `range_gradient`.

    @cached_property
    def _fields(self) -> list[tf.Tensor]:
        return tf.unstack(tf.stop_gradient(self.packed), 4)

    scale = property(lambda self: self._fields[0])
    zero_point = property(lambda self: self._fields[1])
    top_code = property(lambda self: self._fields[2])

    @cached_property
    def active(self) -> tf.Tensor:
        return self._fields[3] > 0

    def range_gradient(self, sums: tf.Tensor) -> tf.Tensor:
        """The gradients of the range's low and high end, in place of the scale's and zero point's.

        Takes the sums of the output's gradient: times the rounding error in steps, where the grid
        clipped above, and where it clipped below.
        """
        rounded, above, below = tf.unstack(sums, 3)
        by_step = rounded / tf.maximum(self.top_code, 1)
        return tf.stack([below - by_step, above + by_step, 0.0, 0.0])

    def stretched(self, factor: tf.Tensor | float) -> "Grid":
        return Grid(self.packed * tf.stack([factor, 1.0, 1.0, 1.0]))


def activation_grids(
    low: tf.Tensor, high: tf.Tensor, bits: list[int], symmetric: bool = False
) -> tf.Tensor:
    """The packed, active grids for vectors of ranges that include 0."""
    top_code = tf.constant([2.0**width - 1 for width in bits], tf.float64)
    low, high = tf.cast(low, tf.float64), tf.cast(high, tf.float64)
    high = tf.where(high - low < SMALLEST_RANGE, tf.ones_like(high), high)
    if symmetric:
        below, above = (top_code + 1) / 2, (top_code - 1) / 2
        step = tf.maximum(-low / below, high / above)
        low, high = -below * step, above * step
    scale = (high - low) / top_code
    # The nudge settles ranges such as [-1, 1], whose zero point is a tie.
    zero_point = tf.minimum(tf.floor(-low / scale + (0.5 + 1e-6)), top_code)
    return tf.cast(tf.stack([scale, zero_point, top_code, tf.ones_like(low)], 1), tf.float32)


def switched(packed: tf.Tensor, active: tf.Tensor) -> tf.Tensor:
    """Packed grids as they are while `active`, and otherwise ones that pass values through."""
    return tf.where(active, packed, [1.0, 0.0, 0.0, 0.0])


class Folded(NamedTuple):
    """A layer's bias and batch norm as `convolved * factor + bias`, in float64."""

    factor: tf.Tensor
    bias: tf.Tensor


class WeightGrid(NamedTuple):
    """Per channel: the kernel is `step * codes`, and the folded kernel `scale * sign * codes`.

    Where folding leaves a channel no code but 0, its sign is 0 and its codes are those of the
    unfolded kernel, so that a batch norm whose gamma is 0 still gets a gradient.
    """

    step: tf.Tensor
    scale: tf.Tensor
    sign: tf.Tensor
    top_code: int

    def codes(self, kernel: tf.Tensor) -> tf.Tensor:
        rounded = tf.math.rint(kernel * (1 / self.step))
        return tf.clip_by_value(rounded, -self.top_code, self.top_code)

    def bias_codes(self, folded: Folded, input_scale: tf.Tensor) -> tf.Tensor:
        bias_scale = tf.cast(input_scale * self.scale, tf.float64)
        return tf.cast(tf.math.rint(folded.bias / bias_scale), tf.float32)


def clipped_kernel(kernel: tf.Tensor, bits: int, active: tf.Tensor | bool) -> tf.Tensor:
    """With a few codes, a grid that reached each channel's largest weight would round most to 0."""
    fixed, axes = tf.stop_gradient(kernel), range(kernel.shape.rank - 1)
    count = tf.maximum(tf.math.count_nonzero(fixed, axes, dtype=tf.float32), 1)  # If it is pruned.
    limit = WEIGHT_REACH[bits] * tf.sqrt(tf.reduce_sum(tf.square(fixed), axes) / count)
    limit = tf.where(active, limit, float("inf"))
    return tf.minimum(tf.maximum(kernel, -limit), limit)


def weight_grid(
    kernel: tf.Tensor, folded: Folded, input_scale: tf.Tensor, bits: int, per_channel: bool
) -> WeightGrid:
    """The symmetric grid of a kernel whose last axis is its output channels."""
    top_code = 2 ** (bits - 1) - 1
    largest = tf.cast(tf.reduce_max(tf.abs(kernel), range(kernel.shape.rank - 1)), tf.float64)
    own_step = tf.maximum(largest / top_code, SMALLEST_WEIGHT_SCALE)
    magnitude = tf.abs(folded.factor)
    # A dead channel has a tiny scale, at which its bias would overflow int32.
    bias_floor = tf.abs(folded.bias) / (tf.cast(input_scale, tf.float64) * LARGEST_BIAS)
    scale = tf.maximum(magnitude * own_step, tf.maximum(bias_floor, SMALLEST_WEIGHT_SCALE))
    if not per_channel:
        scale = tf.fill(tf.shape(scale), tf.reduce_max(scale))
    alive = magnitude * largest > 0.5 * scale
    step = tf.where(alive, scale / magnitude, own_step)
    sign = tf.sign(folded.factor) * tf.cast(alive, tf.float64)
    step, scale, sign = (tf.stop_gradient(tf.cast(x, tf.float32)) for x in (step, scale, sign))
    return WeightGrid(step, scale, sign, top_code)
