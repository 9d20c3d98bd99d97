"""Distillation: the quantized model also learns the float model's class probabilities."""

from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.errors import QatError
from qat.frontends.keras.calls import logits_of
from qat.frontends.keras.versions import version_of

TEMPERATURE = 2.0


def require_teacher(teacher: Any, model: Any) -> None:
    keras = version_of(model)
    if version_of(teacher) is not keras:
        raise QatError("the teacher must be a model of the same Keras version")
    own = {id(weight) for weight in model.weights}
    if any(id(weight) in own for weight in teacher.weights):
        raise QatError("the teacher shares weights with the model; do not quantize it in_place")


def _log_probabilities(output: tf.Tensor) -> tf.Tensor:
    logits = tf.cast(logits_of(output), tf.float32) / TEMPERATURE
    if logits.shape[-1] == 1:  # The other class's logit is 0.
        logits = tf.concat([logits, tf.zeros_like(logits)], -1)
    return tf.nn.log_softmax(logits)


def loss(teacher: Any, outputs: Any, args: Any, kwargs: dict[str, Any]) -> tf.Tensor:
    """The Kullback-Leibler divergence, summed over the outputs. Their last axis is the classes."""
    with tf_private.hidden_from_tapes():
        taught = tf.nest.flatten(teacher(*args, **(kwargs | {"training": False})))
        targets = [
            tf.stop_gradient(_log_probabilities(one)) for one in taught if one.dtype.is_floating
        ]
    ours = [_log_probabilities(one) for one in tf.nest.flatten(outputs) if one.dtype.is_floating]
    if len(ours) != len(targets) or not all(
        map(tf.TensorShape.is_compatible_with, *([x.shape for x in xs] for xs in (ours, targets)))
    ):
        raise QatError("the teacher's outputs have other shapes than the model's")
    divergences = (
        tf.reduce_sum(tf.exp(p) * (p - q), -1) for p, q in zip(targets, ours, strict=True)
    )
    return TEMPERATURE**2 * tf.add_n(list(map(tf.reduce_mean, divergences)))
