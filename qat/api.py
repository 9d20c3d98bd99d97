"""The public functions."""

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat.config import Config
from qat.errors import QatError
from qat.frontends.graph import checkpoints, frozen, rewriting
from qat.frontends.keras import model as keras_model
from qat.litert import export as litert
from qat.rewriters.plan import Plan
from qat.tuning import calibration


def _config(config: Config | None, options: dict[str, Any]) -> Config:
    if config is not None and not isinstance(config, Config):
        raise QatError(f"config is {config!r}; pass a qat.Config, or options by keyword")
    return (config or Config()).with_options(**options)


def quantize_model(
    model: Any,
    config: Config | None = None,
    *,
    in_place: bool = False,
    inputs: Any = None,
    **options: Any,
) -> Any:
    """Returns a copy of a Keras model that trains and predicts with the int8 device's arithmetic.

    Args:
        model: A built Keras 3 or tf-keras model. It stays as it is.
        config: The options, which keywords such as `weight_bits=4` override.
        in_place: Quantize `model` itself, for when Keras cannot copy it.
        inputs: A batch or its tf.TensorSpecs, for a model that does not know its inputs.
    """
    return keras_model.quantize(model, _config(config, options), in_place, inputs)


def calibrate(model: Any, batches: Any, *, steps: int | None = None) -> None:
    """Sets a quantized model's ranges from data, without training it.

    Args:
        batches: An array, a tf.data.Dataset or an iterable of batches. Labels are ignored.
        steps: Read at most this many batches.
    """
    calibration.calibrate(keras_model.program(model), batches, steps)


def plan(model: Any) -> Plan:
    """What is quantized in a quantized model's export, what stays float, and why."""
    return keras_model.program(model).wrapped()[1].plan


def export(model: Any, path: str | os.PathLike[str], *, integer_io: bool = False) -> None:
    """Writes a .tflite file with the integers and scales that the model was trained with.

    Args:
        integer_io: Take and return int8 instead of float32.
    """
    litert.export(keras_model.program(model), path, integer_io)


def load_model(
    path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None, compile: bool = True
) -> Any:
    """Loads a quantized model from a .keras file, with the Keras version that saved it."""
    return keras_model.load(os.fspath(path), custom_objects, compile)


def experimental_create_training_graph(
    input_graph: tf.Graph | None = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
    **options: Any,
) -> Plan:
    """Rewrites a TF1 graph in place. Call it after building the loss and before the optimizer.

    The arguments are tf.contrib.quantize's, and any other of qat's options.
    """
    given = {
        "weight_bits": weight_bits,
        "activation_bits": activation_bits,
        "symmetric": symmetric,
        "delay": quant_delay or 0,
        "freeze_bn_delay": freeze_bn_delay,
    }
    return rewriting.rewrite(input_graph, _config(None, given | options), scope, training=True)


def experimental_create_eval_graph(
    input_graph: tf.Graph | None = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = None,
    scope: str | None = None,
    **options: Any,
) -> Plan:
    """Rewrites a TF1 inference graph in place, with stock ops. Call it before making the Saver."""
    given = {
        "weight_bits": weight_bits,
        "activation_bits": activation_bits,
        "symmetric": symmetric,
        "delay": quant_delay or 0,
    }
    return rewriting.rewrite(input_graph, _config(None, given | options), scope, training=False)


def create_training_graph(
    input_graph: tf.Graph | None = None, quant_delay: int | None = 0, **options: Any
) -> Plan:
    """`experimental_create_training_graph`, with contrib's shorter order of arguments."""
    return experimental_create_training_graph(input_graph, quant_delay=quant_delay, **options)


def create_eval_graph(input_graph: tf.Graph | None = None, **options: Any) -> Plan:
    """`experimental_create_eval_graph`, under contrib's shorter name."""
    return experimental_create_eval_graph(input_graph, **options)


def restore(session: Any, checkpoint: str | os.PathLike[str]) -> None:
    """Restores a rewritten graph's variables from a float, qat or contrib checkpoint."""
    variables = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    if not variables:
        raise QatError("the session's graph has no variables to restore")
    checkpoints.restore_targets(session, checkpoint, checkpoints.targets_of_variables(variables))


def export_frozen(
    frozen_graph: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    input_range: Sequence[float] | None = None,
    integer_io: bool = False,
) -> None:
    """Writes a frozen eval graph as a .tflite file.

    Args:
        inputs, outputs: Node names at which to cut. By default, the graph's own ends.
        input_range: The lowest and highest value of the network's input, instead of the observed.
    """
    if not tf.executing_eagerly():
        raise QatError("exporting needs eager execution; run `qat export` on the file instead")
    litert.export(frozen.program(frozen_graph, inputs, outputs, input_range), path, integer_io)
