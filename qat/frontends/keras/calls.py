"""Carries what Keras attaches to a call's results across a rewrite or a tf.function."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qat.frontends.keras.versions import version_of
from qat.frontends.region import Results

_FROM_LOGITS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


def _attached(output: Any) -> dict[str, Any]:
    found = {name: getattr(output, name, None) for name in ("_keras_logits", "_keras_mask")}
    found = {name: tensor for name, tensor in found.items() if tensor is not None}
    # Without the attribute, Keras's losses look for the logits behind the op.
    by_op = tf.is_symbolic_tensor(output) and output.op.type in _FROM_LOGITS
    if by_op and "_keras_logits" not in found:
        found[output.op.type] = output.op.inputs[0]
    return found


def logits_of(output: tf.Tensor) -> tf.Tensor:
    """What a softmax or sigmoid made the output from, or else the output itself."""
    found = _attached(output)
    return next((found[name] for name in ("_keras_logits", *_FROM_LOGITS) if name in found), output)


def detached(model: Any, call: Callable[[], Any]) -> Results:
    """Runs `call`, and moves the losses that it adds from the model's layers into the results."""
    keras = version_of(model)
    lists = [keras.call_losses(layer) for layer in keras.walk(model)]
    earlier = [list(losses) for losses in lists]
    try:
        outputs = call()
        added = [
            [loss for loss in keras.call_losses(layer) if not any(loss is old for old in before)]
            for layer, before in zip(keras.walk(model), earlier, strict=True)
        ]
    finally:
        for layer, before in zip(keras.walk(model), earlier, strict=False):
            keras.call_losses(layer)[:] = before
    return Results(outputs, ([_attached(output) for output in tf.nest.flatten(outputs)], added))


def reattached(model: Any, results: Results, training: bool) -> Any:
    """The outputs, with everything back where Keras looks for it."""
    keras = version_of(model)
    attachments, losses = results.extras
    for layer, added in zip(keras.walk(model), losses, strict=True):
        keras.call_losses(layer).extend(added)
    outputs = []
    for output, attached in zip(tf.nest.flatten(results.outputs), attachments, strict=True):
        for op_type in attached.keys() & _FROM_LOGITS:
            if training and not tf.executing_eagerly():
                output = _FROM_LOGITS[op_type](attached[op_type])
            elif not training:  # The output is rounded, so a loss would take the log of 0.
                output._keras_logits = attached[op_type]
        for name in attached.keys() - _FROM_LOGITS:
            setattr(output, name, attached[name])
        outputs.append(output)
    return tf.nest.pack_sequence_as(results.outputs, outputs)
