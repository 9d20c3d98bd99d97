"""A quantized model in Keras's files. docs/formats.md describes what this writes."""

import json
import zipfile
from typing import Any

import numpy as np
import tensorflow as tf

from qat.config import Config
from qat.errors import QatError
from qat.formats import FORMAT_VERSION, require_readable
from qat.frontends.keras.state import State
from qat.frontends.keras.versions import VERSIONS, Keras, version_of
from qat.frontends.saved_options import require_same_widths

_WIDTHS = "qat:widths"


def _encode_specs(nest: Any) -> dict[str, Any]:
    if isinstance(nest, tf.TensorSpec):
        return {"name": nest.name, "dims": nest.shape.as_list(), "type": nest.dtype.name}
    if isinstance(nest, dict):
        return {"dict": {key: _encode_specs(value) for key, value in nest.items()}}
    return {"tuple" if isinstance(nest, tuple) else "list": list(map(_encode_specs, nest))}


def _decode_specs(encoded: dict[str, Any]) -> Any:
    if "dims" in encoded:
        return tf.TensorSpec(encoded["dims"], encoded["type"], encoded["name"])
    if "dict" in encoded:
        return {key: _decode_specs(value) for key, value in encoded["dict"].items()}
    ((kind, items),) = encoded.items()
    return (tuple if kind == "tuple" else list)(map(_decode_specs, items))


def to_config(float_model: Any, state: State) -> dict[str, Any]:
    keras = version_of(float_model)
    serialized = keras.module.saving.serialize_keras_object(float_model)
    serialized.pop("compile_config", None)  # Keras saves it with the quantized model.
    return {
        "qat_format_version": FORMAT_VERSION,
        "keras": keras.package,
        "model": serialized,
        "options": state.config.to_dict(),
        "inputs": {entry: _encode_specs(specs) for entry, specs in state.entries.items()},
        "paths": state.paths,
        "ranges": state.range_keys,
    }


def from_config(config: dict[str, Any], custom_objects: Any) -> tuple[Any, State]:
    """The float model, and what makes it quantized."""
    require_readable(config["qat_format_version"])
    saving = VERSIONS[config["keras"]].module.saving
    model = saving.deserialize_keras_object(config["model"], custom_objects=custom_objects)
    specs = {entry: _decode_specs(encoded) for entry, encoded in config["inputs"].items()}
    return model, State(
        Config.from_dict(config["options"]), specs, config["paths"], config["ranges"]
    )


def state_weights(model: Any) -> dict[str, Any]:
    return {**model.qat_ranges, "step": model.qat_step}


def _by_entry(model: Any) -> dict[str, Any]:
    """The model's own weights, numbered as Keras does, and ours by key."""
    theirs = {str(i): weight for i, weight in enumerate(version_of(model).own_weights(model))}
    return theirs | {f"qat:{key.replace('/', ':')}": w for key, w in state_weights(model).items()}


def save_variables(model: Any, store: Any) -> None:
    for entry, weight in _by_entry(model).items():
        store[entry] = weight.numpy()
    store[_WIDTHS] = np.frombuffer(model._qat_state.config.widths().encode(), np.uint8)


def load_variables(model: Any, store: Any) -> None:
    weights, present = _by_entry(model), set(store.keys()) - {_WIDTHS}
    is_float = not any(entry.startswith("qat:") for entry in present)
    if not is_float:
        require_same_widths(np.asarray(store[_WIDTHS]).tobytes().decode(), model._qat_state.config)
    differing = {e for e in present ^ weights.keys() if not (is_float and e.startswith("qat:"))}
    if differing:
        raise QatError(
            f"the file does not fit this model: only one of them has {sorted(differing)[:3]}. "
            "Quantize the model with the entry points and inputs that it was trained with"
        )
    for entry, weight in weights.items():
        # Ranges belong to the weights that they were observed with, so float weights reset them.
        weight.assign(
            np.asarray(store[entry]) if entry in present else np.zeros_like(weight.numpy())
        )


def is_legacy(path: Any) -> bool:
    return str(path).endswith((".h5", ".hdf5")) and not str(path).endswith(".weights.h5")


def version_that_saved(path: str) -> Keras:
    try:
        with tf.io.gfile.GFile(path, "rb") as file, zipfile.ZipFile(file) as archive:
            saved = json.loads(archive.read("config.json"))
    except (tf.errors.OpError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise QatError(f"cannot read {path} as a .keras file: {error}") from None
    if "qat_format_version" not in saved.get("config", {}):
        raise QatError(
            f"{path} holds a float model; load it with Keras, then call qat.quantize_model"
        )
    return VERSIONS[saved["config"]["keras"]]
