"""Learns narrow grids' ranges from the loss, as LSQ does (Esser et al., 2020).

Each end of a range moves by a share of its width, against the sign of its gradient. So nothing
depends on the optimizer, the learning rate or the scale of the loss, and there is no state to save.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from qat.grid import Grid
from qat.kernels.gradients import with_gradient
from qat.ranges import Ranges, summed_across_replicas
from qat.rewriters.phase import Phase
from qat.rewriters.plan import Plan, Quantizer

FIRST_RATE, HALVED_AFTER, LAST_RATE = 0.1, 10, 0.002  # Shares of the width, and steps.


def _learned(plan: Plan) -> list[Quantizer]:
    """A float input's range follows its data, which saves the gradient through the first layer."""
    own = {node.key for node in plan.nodes}
    quantizers = dict.fromkeys(plan.quantizers.values() if plan.config.learn_ranges else ())
    return [one for one in quantizers if one.bits < 8 and own.intersection(one.keys)]


def _changes(rows: tf.Tensor, gradients: tf.Tensor, steps: tf.Tensor, symmetric: bool) -> tf.Tensor:
    """For [low, high] pairs. An end at 0, as after a ReLU, stays there, and none crosses it."""
    if symmetric:
        gradients = (gradients[:, 1:] - gradients[:, :1]) * [-1.0, 1.0]
    rate = tf.maximum(FIRST_RATE / (1 + steps / HALVED_AFTER), LAST_RATE)
    stride = tf.minimum(rate * (rows[:, 1:] - rows[:, :1]), tf.abs(rows) / 4)
    changes = tf.where(
        tf.reduce_all(tf.math.is_finite(gradients)), -stride * tf.sign(gradients), 0.0
    )
    return tf.pad(changes, [[0, 0], [0, 2]])


def learning_phase(
    plan: Plan,
    phase: Phase,
    ranges: Ranges,
    table: tf.Tensor,
    step: tf.Tensor,
    anchors: Sequence[tf.Tensor],
) -> Phase:
    """The ranges move in any backward pass that reaches one of the `anchors`."""
    if not (quantizers := _learned(plan)):
        return phase
    row_of = {key: row for row, key in enumerate(plan.range_keys)}
    owner = {
        key: index for index, one in enumerate(quantizers) for key in one.keys if key in row_of
    }
    rows = [row_of[key] for key in owner]

    def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
        by_key = tf.gather(summed_across_replicas(gradient[:, :2]), list(owner.values()))
        steps = tf.cast(tf.maximum(step - plan.config.delay, 0), tf.float32)
        changes = _changes(tf.gather(table, rows)[:, :2], by_key, steps, plan.config.symmetric)
        with tf.control_dependencies(ranges.add(list(owner), changes)):
            return [tf.identity(tf.zeros_like(anchor)) for anchor in anchors]

    (packed,) = with_gradient(
        [tf.stack([phase.grids[one].packed for one in quantizers])], anchors, backward
    )
    grids = {
        one: Grid(row, learns=True) for one, row in zip(quantizers, tf.unstack(packed), strict=True)
    }
    is_learned = np.isin(plan.range_keys, list(owner))[:, None]
    return replace(
        phase, grids={**phase.grids, **grids}, held=is_learned & phase.grids[quantizers[0]].active
    )
