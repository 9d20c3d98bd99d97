"""What both backends take and return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from qat.grid import WEIGHT_REACH, Folded, Grid, clipped_kernel


class Bounds(NamedTuple):
    """An activation function that only clamps."""

    low: float = -math.inf
    high: float = math.inf


UNBOUNDED = Bounds()
RELU = Bounds(0.0)
RELU6 = Bounds(0.0, 6.0)
LARGEST_WINDOW = 256


@dataclass(frozen=True)
class Convolution:
    """The geometry of a channels-last convolution. With a kernel of rank 2 it is a dense layer."""

    depthwise: bool = False
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    same_padding: bool = False
    paddings: tuple[int, ...] = (0, 0, 0, 0)  # Top, bottom, left, right; before SAME's.
    transposed: bool = False  # Then the strides and the padding are those of its gradient.


@dataclass(frozen=True)
class Window:
    """The geometry of a pool."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    same_padding: bool = False
    paddings: tuple[int, ...] = (0, 0, 0, 0)  # Zeros, as in a Convolution.


class BatchNorm(NamedTuple):
    gamma: tf.Tensor
    beta: tf.Tensor
    moving_mean: tf.Tensor
    moving_variance: tf.Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution with what is fused into it."""

    convolution: Convolution
    kernel: tf.Tensor
    bias: tf.Tensor | None = None
    batch_norm: BatchNorm | None = None
    epsilon: float = 0.0
    unbiased_variance: bool = False  # Of the variance that is returned, never the one applied.
    bounds: Bounds = UNBOUNDED
    weight_bits: int = 8
    per_channel: bool = True
    output_size: Any = ()  # The height and width that a transposed convolution gives.

    def kernel_by_channel(self) -> tf.Tensor:
        """The kernel with all output channels on its last axis, as a depthwise one's are not."""
        if not self.convolution.depthwise:
            return self.kernel
        return tf.reshape(self.kernel, [*self.kernel.shape[:2], 1, -1])

    def at_width(self, bits: int, per_channel: bool, active: tf.Tensor | bool = True) -> "Layer":
        kernel = self.kernel
        if bits in WEIGHT_REACH:
            clipped = clipped_kernel(self.kernel_by_channel(), bits, active)
            kernel = tf.reshape(clipped, kernel.shape)
        return replace(self, kernel=kernel, weight_bits=bits, per_channel=per_channel)

    def folded(self) -> Folded:
        zeros = tf.zeros(tf.shape(self.kernel_by_channel())[-1:], tf.float64)
        bias = zeros if self.bias is None else tf.cast(self.bias, tf.float64)
        if self.batch_norm is None:
            return Folded(zeros + 1, bias)
        gamma, beta, mean, variance = (tf.cast(x, tf.float64) for x in self.batch_norm)
        factor = gamma * tf.math.rsqrt(tf.stop_gradient(variance) + self.epsilon)
        return Folded(factor, beta + (bias - tf.stop_gradient(mean)) * factor)


class Edge(NamedTuple):
    """An activation between two ops, in the form that its backend likes."""

    data: Any
    grid: Grid
    shape: tf.TensorShape = None  # As far as it is known, for data that does not tell.


def common_grid(edges: Sequence[Edge]) -> Grid:
    """Of edges on one grid. It keeps a NaN that any of them carries."""
    if len(edges) == 1:
        return edges[0].grid
    return Grid(tf.reduce_max([edge.grid.packed for edge in edges], 0))


class Formula(Protocol):
    """An op on real values. Equal formulas share a trace, so it must be hashable."""

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor: ...


class Rounded(NamedTuple):
    edge: Edge
    observed: tf.Tensor  # The lowest and highest value before rounding, widened to include 0.


class LayerOutput(NamedTuple):
    rounded: Rounded
    mean: tf.Tensor | None  # What batch norm normalised with.
    variance: tf.Tensor | None
    convolved: tf.Tensor  # The real values before the bias, if `expose_convolved`.


class Backend(Protocol):
    """Each op rounds to its `target` grid, and its gradient passes where nothing was clipped."""

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded: ...

    def dequantize(self, x: Edge) -> tf.Tensor: ...

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded: ...

    def apply(
        self, formula: Formula, inputs: Sequence[Edge], target: Grid, bounds: Bounds = UNBOUNDED
    ) -> Rounded: ...

    def move(
        self,
        inputs: Sequence[Edge],
        forward: Callable[..., tf.Tensor],
        backward: Callable[[tf.Tensor], Sequence[tf.Tensor]],
    ) -> Edge:
        """Rearranges data on one grid. `forward` must also work on an empty first axis."""

    def max_pool(self, x: Edge, window: Window) -> Edge:
        """For windows of up to LARGEST_WINDOW positions."""

    def layer(
        self,
        x: Edge,
        layer: Layer,
        target: Grid,
        batch_statistics: tf.Tensor | bool,
        expose_convolved: bool = False,
    ) -> LayerOutput: ...
