"""The public functions."""

import os
from typing import Any

from qat.config import Config
from qat.errors import QatError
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
