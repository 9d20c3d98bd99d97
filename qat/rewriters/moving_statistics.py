"""Keeps batch norm's moving statistics up to date once the fused op has taken its place."""

import tensorflow as tf

from qat import tf_private
from qat.kernels.interface import LayerOutput
from qat.rewriters.editing import redirect
from qat.rewriters.patterns.batch_norm import Normalization

HASTENED_RATE = 0.1


def feed_updates(
    norm: Normalization,
    output: LayerOutput,
    batch_statistics: tf.Tensor | bool,
    hastened: tf.Tensor | None,
) -> None:
    """Hands the fused op's statistics to the model's own update ops, which idle once frozen.

    Narrow grids shift the statistics faster than the usual momentum follows. While `hastened`, they
    move by at least HASTENED_RATE, which leaves nothing to estimate again after training.
    """
    for statistic, batch in ((norm.mean, output.mean), (norm.variance, output.variance)):
        moving, update = statistic.moving, statistic.update
        reported = batch = tf.stop_gradient(batch)
        if statistic.reported.shape.rank > 1:
            reported = tf.reshape(reported, statistic.reported.shape)
        reported.set_shape(statistic.reported.shape)
        if norm.rate != 1:
            reported = moving + norm.rate * (reported - moving)
        outside = [op for op in statistic.reported.consumers() if op not in norm.ops]
        redirect(outside, statistic.reported, reported)
        idle, value = 0.0 if "Sub" in update.type else moving, update.inputs[1]
        if hastened is not None:
            change = HASTENED_RATE * (tf.reshape(batch, moving.shape) - moving)
            is_larger = hastened & (tf.abs(change) > tf.abs(value - idle))
            value = tf.where(is_larger, -change if "Sub" in update.type else moving + change, value)
        if batch_statistics is not True:
            value = tf.where(batch_statistics, value, idle)
        if value is not update.inputs[1]:
            tf_private.repoint(update, 1, value)
