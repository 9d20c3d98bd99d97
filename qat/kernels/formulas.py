"""The formulas that the native backend has ops of its own for."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from qat.grid import Grid

FUNCTIONS: dict[tuple[str, float], Callable[[tf.Tensor], tf.Tensor]] = {
    ("sigmoid", 0): tf.sigmoid,
    ("tanh", 0): tf.tanh,
    ("swish", 0): lambda x: x * tf.sigmoid(x),
    ("hard_swish", 0): lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    ("gelu", 0): tf.nn.gelu,
    ("gelu", 1): lambda x: 0.5 * x * (1 + tf.tanh(x * (0.7978845608 + 0.0356774081 * x * x))),
    ("elu", 0): tf.nn.elu,
}


@dataclass(frozen=True)
class Curve:
    """An activation function of one value."""

    kind: str
    setting: float = 0  # A leaky ReLU's slope, or 1 for the GELU that is approximated by tanh.

    def smooth(self, x: tf.Tensor) -> tf.Tensor:
        if self.kind == "leaky_relu":
            return tf.nn.leaky_relu(x, self.setting)
        return FUNCTIONS[self.kind, self.setting](x)

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        (x,) = values
        if self.kind != "swish":
            return self.smooth(x)
        gate = tf.sigmoid(x)  # The device rounds it, which shows only at 8 bits.
        error = tf.minimum(tf.math.rint(gate * 256), 255) / 256 - gate
        rounds = target.active & (target.top_code < 256)
        return x * (gate + tf.stop_gradient(tf.where(rounds, error, 0.0)))


@dataclass(frozen=True)
class Product:
    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        return values[0] * values[1]


@dataclass(frozen=True)
class Centering:
    """Takes one number from each row along the last axis."""

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        return values[0] - values[1]


@dataclass(frozen=True)
class UnitLength:
    """Along the last axis."""

    added_square: float

    def factor(self, sum_of_squares: tf.Tensor) -> tf.Tensor:
        return tf.math.rsqrt(sum_of_squares + self.added_square + 1e-30)

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        (x,) = values
        return x * self.factor(tf.reduce_sum(x * x, -1, True))


@dataclass(frozen=True)
class Mean:
    axes: tuple[int, ...]
    keep_dims: bool

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values[0], self.axes, self.keep_dims)
