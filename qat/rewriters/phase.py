"""What the step counter and the ranges mean for one run of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from qat.grid import Grid, activation_grids, switched
from qat.ranges import NO_RANGES, UNROUNDED, observed_rows
from qat.rewriters.dataflow import values_of
from qat.rewriters.plan import Plan, Quantizer


@dataclass(frozen=True, eq=False)
class Phase:
    grids: Mapping[Quantizer, Grid]
    training: bool = False
    batch_statistics: tf.Tensor | bool = True  # For the batch norms that were traced to use them.
    held: tf.Tensor | bool = False  # The rows of the table that observations no longer move.


def _extremes(weight: tf.Tensor) -> tf.Tensor:
    ends = [tf.minimum(tf.reduce_min(weight), 0), tf.maximum(tf.reduce_max(weight), 0)]
    return tf.stop_gradient(tf.stack([*ends, 1.0, 0.0]))


def grids(
    plan: Plan,
    table: tf.Tensor,
    active: tf.Tensor | bool,
    weights: Mapping[str, tf.Tensor] | None = None,
) -> dict[Quantizer, Grid]:
    """All of a plan's grids, in a few vector ops.

    `table` has a row for each of its range keys. `weights` are the values of the plan's.
    """
    weights = weights or {key: values_of(weight) for key, weight in plan.weights.items()}
    if weights:
        table = tf.concat([table, tf.stack([_extremes(one) for one in weights.values()])], 0)
    row = {key: index for index, key in enumerate([*plan.range_keys, *weights])}
    quantizers = list(dict.fromkeys(plan.quantizers.values()))
    ranged = [quantizer for quantizer in quantizers if not quantizer.fixed]
    most = max(len(quantizer.keys) for quantizer in ranged)
    members = [[row[key] for key in (quantizer.keys * most)[:most]] for quantizer in ranged]
    bounds = tf.gather(table, members)
    low, high = tf.reduce_min(bounds[:, :, 0], 1), tf.reduce_max(bounds[:, :, 1], 1)
    packed = activation_grids(
        low,
        high,
        [quantizer.bits for quantizer in ranged],
        plan.config.symmetric or plan.config.is_wide,
    )
    rounded = tf.reduce_all(tf.not_equal(bounds[:, :, 2:3], UNROUNDED), 1)
    rows = tf.unstack(switched(packed, rounded & active), len(ranged))
    result = {quantizer: Grid(one) for quantizer, one in zip(ranged, rows, strict=True)}
    for quantizer in quantizers:
        if quantizer.fixed:
            result[quantizer] = Grid(
                switched(tf.constant([*quantizer.fixed, 2.0**quantizer.bits - 1, 1.0]), active)
            )
    return result


def training_phase(plan: Plan, table: tf.Tensor, step: tf.Tensor) -> Phase:
    """Floats pass through during the delay, and for as long as any range is unknown."""
    active = (step >= plan.config.delay) & tf.reduce_all(observed_rows(table))
    freeze = plan.config.freeze_bn_delay
    return Phase(grids(plan, table, active), True, True if freeze is None else step < freeze)


def inference_phase(plan: Plan, table: tf.Tensor, step: tf.Tensor) -> Phase:
    active = step >= plan.config.delay
    ready = ~active | tf.reduce_all(tf.not_equal(table[:, 2], 0))
    check = tf.raw_ops.Assert(condition=ready, data=[f"The model has no ranges yet: {NO_RANGES}"])
    with tf.control_dependencies([check]):
        # XLA drops assertions, so there the outputs become NaN.
        table = tf.where(ready, table, float("nan"))
    return Phase(grids(plan, table, active))


def observing_phase(plan: Plan, table: tf.Tensor) -> Phase:
    return Phase(grids(plan, table, False))
