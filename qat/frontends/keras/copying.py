"""Copies a Keras model with its weights."""

import inspect
from collections.abc import Callable
from typing import Any

from qat.errors import QatError
from qat.frontends.keras.versions import version_of


def custom_objects(model: Any) -> dict[str, Any]:
    """The user's classes and functions, which Keras looks up by name."""
    keras = version_of(model)
    layers = list(keras.walk(model))
    functions = [v for layer in layers for v in vars(layer).values() if inspect.isfunction(v)]
    things: list[Any] = [*map(type, layers), *functions]
    return {
        thing.__name__: thing
        for thing in things
        if not (thing.__module__ or "").startswith(f"{keras.package}.")
    }


def _rebuilt(model: Any) -> Any:
    keras, custom = version_of(model).module, custom_objects(model)
    copies: dict[int, Any] = {}  # Keeps a layer shared between nested models.

    def copy(layer: Any) -> Any:
        if id(layer) in copies:
            return copies[id(layer)]
        if type(layer) is keras.layers.Lambda:  # Its function seldom survives a config.
            shape = layer._output_shape
            new = type(layer)(layer.function, shape, layer.mask, layer.arguments, name=layer.name)
        elif isinstance(layer, keras.Model) and type(layer).__name__ not in custom:
            new = keras.models.clone_model(layer, clone_function=copy)
        else:  # Cloning a subclass would drop the class, and its train_step.
            new = type(layer).from_config(layer.get_config())
        return copies.setdefault(id(layer), new)

    with keras.utils.custom_object_scope(custom):
        return copy(model)


def copy_model(model: Any, build: Callable[[Any], Any], fingerprint: Callable[[Any], Any]) -> Any:
    """`build` gives a copy its weights; `fingerprint` must agree on both models."""
    keras = version_of(model)
    try:
        copy = _rebuilt(model)
        build(copy)
        pairs = list(zip(keras.walk(model), keras.walk(copy), strict=True))
        if any(theirs is ours and keras.own_weights(ours) for theirs, ours in pairs):
            raise ValueError("its config holds the layers themselves")
        for theirs, ours in pairs:  # Parents come first, and their setting spreads downward.
            ours.trainable = theirs.trainable
        for theirs, ours in pairs:
            keras.copy_own_state(theirs, ours)
        # Only the user's classes can have a config that leaves something out.
        modules = (thing.__module__ or "" for thing in custom_objects(model).values())
        has_own_code = not all(module.startswith("tensorflow.") for module in modules)
        if has_own_code and fingerprint(copy) != fingerprint(model):
            raise ValueError("the model that its config describes computes something else")
    except Exception as error:
        raise QatError(
            f"Keras cannot copy this model ({type(error).__name__}: {error}). Give its custom "
            "layers a get_config, or pass in_place=True to change the model itself"
        ) from error
    return copy
