"""The ranges of activations: their variables, and how observations move them.

A range is one float32 variable, [low, high, batches, strikes]. `batches` counts the observations
behind it. `strikes` is 1 or -1 if the last observation was set aside as far too wide or too narrow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from qat import tf_private
from qat.errors import QatError

STATE_SIZE = 4
UNROUNDED = -1.0  # As `batches`: imported without a range, so evaluation leaves the tensor float.
TRAINING_RATE = 0.05
OUTLIER_FACTOR = 8.0
YOUNG = 5  # Batches.
NO_RANGES = "train the model for a step, or call qat.calibrate(model, batches)"


def updated(table: tf.Tensor, observed: tf.Tensor) -> tf.Tensor:
    """Moves each row of `table` toward the batch's [low, high] in that row of `observed`.

    A range is the mean of its observations until their weight falls to TRAINING_RATE, and a moving
    average from then on. An observation of a wholly different size is set aside. If the next one
    is like it, the range was wrong, and starts again from there; but narrow batches, such as blank
    images, overturn only a young range. One NaN changes no row.
    """
    bounds, batches, strikes = table[:, :2], table[:, 2:3], table[:, 3:]
    width, new_width = (x[:, 1:] - x[:, :1] for x in (bounds, observed))
    narrow = (OUTLIER_FACTOR * new_width < width) & (batches <= YOUNG)
    strike = tf.cast(new_width > OUTLIER_FACTOR * width, tf.float32) - tf.cast(narrow, tf.float32)
    restart = (strike * strikes > 0) | (width <= 0)
    set_aside = tf.not_equal(strike, 0) & ~restart
    count = tf.where(restart, 1.0, batches + 1)
    rate = tf.maximum(1 / count, TRAINING_RATE)
    moved = tf.concat([bounds * (1 - rate) + observed * rate, count, tf.zeros_like(count)], 1)
    result = tf.where(set_aside, tf.concat([bounds, batches, strike], 1), moved)
    return tf.where(tf.reduce_all(tf.math.is_finite(new_width)), result, table)


def summarized(observed: np.ndarray, beyond: np.ndarray) -> np.ndarray:
    """The table for [batches, rows, 2] finite observations, without those of a very different size.

    In each row, the extremes of `beyond` batches may lie outside the range, up to half.
    """
    widths = np.ma.masked_equal(observed[..., 1] - observed[..., 0], 0)
    typical = np.ma.median(widths, 0)
    usual = ((widths < OUTLIER_FACTOR * typical) & (OUTLIER_FACTOR * widths > typical)).filled(
        False
    )
    counts = np.maximum(usual.sum(0), 1)
    falling = -np.sort(-np.abs(observed) * usual[..., None], 0)
    ends = falling[np.minimum(beyond, (counts - 1) // 2), np.arange(len(counts))] * [-1, 1]
    return np.column_stack([ends, counts, np.zeros_like(counts)]).astype(np.float32)


def observed_rows(table: tf.Tensor) -> tf.Tensor:
    return table[:, 2] > 0


def widest(observations: Sequence[tf.Tensor]) -> tf.Tensor:
    """Combines tensors of [low, high] pairs, keeping any NaN."""
    if len(observations) == 1:
        return observations[0]
    return tf.reduce_max(tf.stack(observations) * [-1.0, 1.0], 0) * [-1.0, 1.0]


def across_replicas(observed: tf.Tensor) -> tf.Tensor:
    """Gives every replica what all of them observed. tf.distribute has no minimum or maximum."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return observed
    return widest(tf.unstack(context.all_gather(observed[None], 0), context.num_replicas_in_sync))


def summed_across_replicas(tensor: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    alone = context is None or context.num_replicas_in_sync == 1
    return tensor if alone else tf.reduce_sum(context.all_gather(tensor[None], 0), 0)


def _own_copy(variable: tf.Variable) -> tf.Variable:
    """Replicas compute the same update, so each writes its own copy, without another exchange."""
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    return tf_private.local_copy(variable) if in_replica else variable


@dataclass(frozen=True, eq=False)
class Ranges:
    """A model's range variables by key, and its count of training steps."""

    variables: Mapping[str, tf.Variable]
    step: tf.Variable

    def read(self, keys: Sequence[str]) -> tf.Tensor:
        for key in keys:
            if key not in self.variables:
                raise QatError(
                    f"this call of the model rounds a tensor ({key}) that was not there when the "
                    "model was quantized. Quantize it with `inputs=` like the ones it is called on"
                )
        return tf.stack([self.variables[key] for key in keys])

    def any_observed(self) -> bool:
        return any(variable.numpy()[2] > 0 for variable in self.variables.values())

    def write(self, keys: Sequence[str], table: tf.Tensor) -> list[tf.Operation]:
        rows = tf.unstack(table, len(keys))
        return [
            _own_copy(self.variables[key]).assign(row, read_value=False)
            for key, row in zip(keys, rows, strict=True)
        ]

    def add(self, keys: Sequence[str], changes: tf.Tensor) -> list[tf.Operation]:
        rows = tf.unstack(changes, len(keys))
        return [
            _own_copy(self.variables[key]).assign_add(row, read_value=False)
            for key, row in zip(keys, rows, strict=True)
        ]

    def commit(
        self,
        keys: Sequence[str],
        table: tf.Tensor,
        observed: tf.Tensor,
        step: tf.Tensor,
        held: tf.Tensor | bool,
    ) -> list[tf.Operation]:
        """Ends the training step that began at `step`. Several calls in one loss count once."""
        writes = self.write(keys, tf.where(held, table, updated(table, observed)))
        return [*writes, _own_copy(self.step).assign(step + 1, read_value=False)]


def new_ranges(keys: Sequence[str]) -> Ranges:
    def variable(name: str, value: object, dtype: tf.DType) -> tf.Variable:
        aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
        return tf.Variable(value, False, name=name, dtype=dtype, aggregation=aggregation)

    variables = {key: variable("qat_range", [0.0] * STATE_SIZE, tf.float32) for key in keys}
    return Ranges(variables, variable("qat_step", 0, tf.int64))
