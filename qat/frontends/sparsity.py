"""Keeps the zeros of pruned kernels.

A zero that gets no gradient stays zero under any optimizer and weight decay, so no mask is stored.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

PRUNED_SHARE = 0.1  # Of exact zeros, which training alone does not make.


def pruned(variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """As they are now, while a step is being traced. A kernel of only zeros is yet to learn."""
    with tf.init_scope():
        kernels = [variable for variable in variables if variable.shape.rank > 1]
        return [kernel for kernel in kernels if PRUNED_SHARE <= np.mean(kernel.numpy() == 0) < 1]


def masked(gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    if not isinstance(gradient, tf.Tensor):  # An embedding's rows are no pruned kernel.
        return gradient
    return tf.where(tf.equal(variable, 0), tf.zeros([], gradient.dtype), gradient)
