"""Opens a .keras or .h5 file, with the Keras version that saved it and in its safe mode."""

import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from qat.config import Config
from qat.errors import QatError, first_line
from qat.frontends.graph.model_graph import Ends
from qat.frontends.keras import model as keras_model
from qat.frontends.keras.state import CALL, entry_specs
from qat.frontends.keras.versions import VERSIONS, version_of
from qat.frontends.program import Program


def _saved_by(path: Path) -> str:
    if path.suffix.lower() == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("metadata.json"))["keras_version"]
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise ValueError("it holds only weights; save the whole model")
        return tf.compat.as_str(file.attrs["keras_version"])


def _load(path: Path) -> Any:
    try:
        keras = VERSIONS["keras" if int(_saved_by(path).partition(".")[0]) >= 3 else "tf_keras"]
        custom = {keras_model.QatModel.__name__: keras_model.QatModel}
        with keras.safe_mode():
            return keras.module.models.load_model(path, custom_objects=custom, compile=False)
    except Exception as error:
        raise QatError(
            f"cannot read {path} as a Keras model: {first_line(error)}. If it has Lambda or custom "
            "layers, load it in Python and pass the model, or export a SavedModel"
        ) from error


def _cut(model: Any, given: Ends) -> Any:
    """At the outputs of the layers with these names."""
    if given.constants:
        raise QatError("a Keras model has no placeholders; leave out --constants")
    if not (given.inputs or given.outputs):
        return model
    try:
        inputs = [model.get_layer(name).output for name in given.inputs] or model.inputs
        outputs = {name: model.get_layer(name).output for name in given.outputs} or model.output
        return version_of(model).module.Model(inputs[0] if len(inputs) == 1 else inputs, outputs)
    except (ValueError, AttributeError) as error:
        raise QatError(f"cannot cut the model there: {first_line(error)}") from None


def program(source: Path | Any, given: Ends, config: Config) -> Program:
    """`source` may also be a model, which stays as it is."""
    model = _load(source) if isinstance(source, Path) else source
    if isinstance(model, keras_model.QatModel):
        if given != Ends() or config != Config():
            raise QatError("this model is quantized already, so its options and ends are fixed")
        return model.qat_program()
    model, example = _cut(model, given), None
    if given.input_shapes and version_of(model).input_structure(model) is None:
        specs = [tf.TensorSpec(shape) for shape in given.input_shapes]
        example = specs[0] if len(specs) == 1 else specs
    elif given.input_shapes:
        own = entry_specs(model, None, None)[CALL]
        flat = tf.nest.flatten(own)
        shapes = given.shapes_for([spec.name for spec in flat])
        specs = [
            tf.TensorSpec(shape, s.dtype, s.name) for s, shape in zip(flat, shapes, strict=True)
        ]
        for spec, new in zip(flat, specs, strict=True):
            if not spec.is_compatible_with(new):
                raise QatError(f"the input {spec.name} has shape {spec.shape}, not {new.shape}")
        example = tf.nest.pack_sequence_as(own, specs)
    try:
        quantized = keras_model.quantize(model, config, isinstance(source, Path), example, None)
    except ValueError as error:
        if isinstance(error, QatError) or not given.input_shapes:
            raise
        raise QatError(
            f"the model cannot take {given.input_shapes}: {first_line(error)}"
        ) from error
    return quantized.qat_program()
