"""Keeps batch norm's moving statistics up to date once the fused op has taken its place."""

import tensorflow as tf

from qat import tf_private
from qat.kernels.interface import LayerOutput
from qat.rewriters.editing import redirect
from qat.rewriters.patterns.batch_norm import Normalization


def feed_updates(
    norm: Normalization, output: LayerOutput, batch_statistics: tf.Tensor | bool
) -> None:
    """Hands the fused op's statistics to the model's own update ops, which idle once frozen."""
    for statistic, batch in ((norm.mean, output.mean), (norm.variance, output.variance)):
        moving, update = statistic.moving, statistic.update
        reported = tf.stop_gradient(batch)
        if statistic.reported.shape.rank > 1:
            reported = tf.reshape(reported, statistic.reported.shape)
        reported.set_shape(statistic.reported.shape)
        if norm.rate != 1:
            reported = moving + norm.rate * (reported - moving)
        outside = [op for op in statistic.reported.consumers() if op not in norm.ops]
        redirect(outside, statistic.reported, reported)
        if batch_statistics is not True:
            idle = 0.0 if "Sub" in update.type else moving
            tf_private.repoint(update, 1, tf.where(batch_statistics, update.inputs[1], idle))
