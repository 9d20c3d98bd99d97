"""Keeps the zeros of pruned kernels.

A zero that gets no gradient stays zero under any optimizer and weight decay, so no mask is stored.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from qat import tf_private

PRUNED_SHARE = 0.1  # Of exact zeros, which training alone does not make.


@tf.RegisterGradient("QatKeepZeros")
def _keep_zeros(read: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(read.outputs[0], 0), tf.zeros([], gradient.dtype), gradient)


def _is_pruned(kernel: np.ndarray) -> bool:
    """Zeros from an initializer, a constraint or newly added channels are meant to be learned."""
    zeros = kernel == 0
    if zeros.mean() < PRUNED_SHARE or not kernel.min() < 0 < kernel.max():
        return False
    zeros = zeros.reshape(-1, *kernel.shape[-2:])
    in_use = zeros[:, ~zeros.all((0, 2))][:, :, ~zeros.all((0, 1))]
    return bool(in_use.mean() >= PRUNED_SHARE)


def keep_zeros(ops: Sequence[tf.Operation], variables: Sequence[tf.Variable]) -> None:
    """Changes the gradient of the reads among `ops` of kernels that are pruned as of now."""
    with tf.init_scope():
        pruned = [one for one in variables if one.shape.rank > 1 and _is_pruned(one.numpy())]
    handles = {id(handle) for variable in pruned for handle in tf_private.handles(variable)}
    for op in ops if handles else ():
        if op.type == "ReadVariableOp" and id(tf_private.captured(op.inputs[0])) in handles:
            tf_private.set_attribute(op, "_gradient_op_type", s=b"QatKeepZeros")
