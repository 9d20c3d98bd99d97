"""Gives tensors a hand-written gradient."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qat import tf_private

_numbers = itertools.count()


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[..., Sequence[Any]],
) -> list[tf.Tensor]:
    """Copies of `outputs`, from whose gradients `backward` computes those of `inputs`.

    tf.custom_gradient would walk the whole graph behind them, for every layer.
    """
    name, count = f"QatGradient{next(_numbers)}", len(outputs)

    @tf.RegisterGradient(name)
    def _(op: tf.Operation, *given: tf.Tensor) -> list[Any]:
        with tf_private.plain_shapes():
            return [*[None] * count, *backward(*given[:count])]

    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        return tf.identity_n([*outputs, *inputs])[:count]


def with_gradient_of(surrogate: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, but NaN wherever the surrogate is not finite."""
    return tf.stop_gradient(value) + (surrogate - tf.stop_gradient(surrogate))
