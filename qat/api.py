"""The public functions."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat.analysis import mixed_precision, sensitivity, tensorboard
from qat.config import Config, Rule, config_from
from qat.errors import QatError
from qat.files import require_writable
from qat.frontends.function import QuantizedFunction
from qat.frontends.graph import checkpoints, frozen, rewriting
from qat.frontends.keras import model as keras_model
from qat.frontends.program import Program
from qat.litert import export as litert
from qat.rewriters.plan import Plan
from qat.tuning import calibration
from qat.tuning.batches import as_batches, first_batch


def quantize_model(
    model: Any,
    config: Config | None = None,
    *,
    in_place: bool = False,
    inputs: Any = None,
    entry_points: Any = None,
    teacher: Any = None,
    **options: Any,
) -> Any:
    """Returns a copy of a Keras model that trains and predicts with the int8 device's arithmetic.

    Args:
        model: A built Keras 3 or tf-keras model. It stays as it is.
        config: The options, which keywords such as `weight_bits=4` override.
        in_place: Quantize `model` itself, for when Keras cannot copy it.
        inputs: A batch or its tf.TensorSpecs, for a model that does not know its inputs.
        entry_points: The names of the layers and methods that a step calls directly, or a
            dictionary from those names to their `inputs`.
        teacher: A float classifier, usually `model`, whose outputs training also learns from.
    """
    if in_place and teacher is model:
        raise QatError("a model cannot teach itself in_place; quantize a copy")
    config = config_from(config, options)
    quantized = keras_model.quantize(model, config, in_place, inputs, entry_points)
    return keras_model.taught_by(quantized, teacher)


def quantize_function(
    function: Any, inputs: Any, config: Config | None = None, **options: Any
) -> QuantizedFunction:
    """Returns a tf.Module that calls `function` quantized, with the function's own variables.

    Args:
        function: A plain function, a tf.function, a tf.Module or a loaded SavedModel.
        inputs: A batch or its tf.TensorSpecs. A tuple is several arguments.
    """
    if not callable(function):
        raise QatError(
            f"a {type(function).__name__} cannot be called; pass one of its methods or signatures"
        )
    return QuantizedFunction(function, inputs, config_from(config, options))


def strip(model: Any, *, in_place: bool = False) -> Any:
    """Returns a plain float copy of a quantized Keras model, with its trained weights."""
    return keras_model.strip(model, in_place)


def _program(model: Any) -> Program:
    for holder in (model, getattr(model, "call", model)):  # The latter, for a layer as entry point.
        if hasattr(holder, "qat_program"):
            return holder.qat_program()
    raise QatError("this model is not quantized; use the one that qat.quantize_model returns")


def tensorboard_callback(model: Any, log_dir: str | os.PathLike[str], batch: Any) -> Any:
    """A Keras callback that logs each range after every epoch, with the share that it clips.

    Args:
        batch: The inputs on which clipping is measured.
    """
    return tensorboard.callback(_program(model), model, os.fspath(log_dir), batch)


def calibrate(model: Any, batches: Any, *, steps: int | None = None) -> None:
    """Sets a quantized model's ranges from data, without training it.

    Args:
        batches: An array, a tf.data.Dataset or an iterable of batches. Labels are ignored.
        steps: Read at most this many batches.
    """
    calibration.calibrate(_program(model), batches, steps)


def choose_widths(model: Any, batches: Any, average_bits: float, *, steps: int = 8) -> list[Rule]:
    """Rules that give each layer of a quantized model the weight width that its sensitivity earns.

    Args:
        model: With ranges, from `calibrate` or training.
        average_bits: The budget, as bits per weight.
        steps: Read at most this many batches.
    """
    program = _program(model)
    some = itertools.islice(as_batches(batches, program.input_specs), steps)
    found = sensitivity.measure(program, some)
    return mixed_precision.choose(program.wrapped()[1].plan, found, average_bits)


def plan(model: Any) -> Plan:
    """What is quantized in a quantized model's export, what stays float, and why."""
    return _program(model).wrapped()[1].plan


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    integer_io: bool = False,
    batch_size: int | None = None,
    packed: bool | None = None,
    sample: Any = None,
) -> None:
    """Writes a .tflite file with the integers and scales that the model was trained with.

    The file is run in LiteRT and compared with the model first.

    Args:
        integer_io: Take and return int8 instead of float32.
        batch_size: Fixes the file's batch size.
        packed: Store weights of up to 4 bits two to a byte. By default, 4-bit ones are.
        sample: A batch to compare on, instead of noise.
    """
    program = _program(model)
    sample = None if sample is None else first_batch(sample, program.input_specs)
    litert.export(
        program,
        path,
        integer_io=integer_io,
        batch_size=batch_size,
        packed=packed,
        sample=sample,
    )


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    *,
    teacher: Any = None,
) -> Any:
    """Loads a quantized model from a .keras file, with the Keras version that saved it.

    Args:
        teacher: To go on distilling. The file does not hold one.
    """
    return keras_model.taught_by(
        keras_model.load(os.fspath(path), custom_objects, compile), teacher
    )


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
    return rewriting.rewrite(input_graph, config_from(None, given | options), scope, training=True)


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
    return rewriting.rewrite(input_graph, config_from(None, given | options), scope, training=False)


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
    packed: bool | None = None,
) -> None:
    """Writes a frozen eval graph as a .tflite file.

    Args:
        inputs, outputs: Node names at which to cut. By default, the graph's own ends.
        input_range: The lowest and highest value of the network's input, instead of the observed.
    """
    require_writable(path, frozen_graph)
    if not tf.executing_eagerly():
        raise QatError("exporting needs eager execution; run `qat export` on the file instead")
    litert.export(
        frozen.program(frozen_graph, inputs, outputs, input_range),
        path,
        integer_io=integer_io,
        packed=packed,
    )
