"""Copies a Keras model with its weights."""

from typing import Any

from qat.errors import QatError
from qat.frontends.keras.versions import version_of


def _rebuilt(model: Any) -> Any:
    keras = version_of(model)
    classes = {type(layer) for layer in keras.walk(model)}
    custom = {c.__name__: c for c in classes if not c.__module__.startswith(f"{keras.package}.")}
    with keras.module.utils.custom_object_scope(custom):
        if type(model).__name__ in custom:  # Cloning would drop the class, and its train_step.
            return type(model).from_config(model.get_config())
        return keras.module.models.clone_model(model)


def copy_model(model: Any, build: Any) -> Any:
    """`build(copy)` calls a copy that does not have its weights yet."""
    keras = version_of(model)
    try:
        copy = _rebuilt(model)
        if not copy.built:
            build(copy)
        pairs = list(zip(keras.walk(model), keras.walk(copy), strict=True))
        if any(theirs is ours and keras.own_weights(ours) for theirs, ours in pairs):
            raise ValueError("its config holds the layers themselves")
        for theirs, ours in pairs:  # Parents come first, and their setting spreads downward.
            ours.trainable = theirs.trainable
        for theirs, ours in pairs:
            keras.copy_own_weights(theirs, ours)
    except Exception as error:
        raise QatError(
            f"Keras cannot copy this model ({type(error).__name__}: {error}). Give its custom "
            "layers a get_config, or pass in_place=True to quantize the model itself"
        ) from error
    return copy
