"""Where Keras 3 and tf-keras differ, and every use of their private attributes."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from qat import tf_private
from qat.errors import QatError


class Keras:
    package: str

    @property
    def module(self) -> Any:
        return importlib.import_module(self.package)

    def children(self, layer: Any) -> list[Any]:
        return list(layer._flatten_layers(include_self=False, recursive=False))

    def walk(self, layer: Any) -> Iterator[Any]:
        return iter(layer._flatten_layers())

    def _weights(self, layer: Any) -> list[Any]:
        raise NotImplementedError

    def own_weights(self, layer: Any) -> list[Any]:
        """Without those of its layers, and without ours."""
        ours = [*vars(layer).get("qat_ranges", {}).values(), vars(layer).get("qat_step")]
        ids = set(map(id, ours))
        return [weight for weight in self._weights(layer) if id(weight) not in ids]

    def set_policy(self, layer: Any, policy: Any) -> None:
        raise NotImplementedError

    def compute_in_float32(self, model: Any) -> Callable[[], object]:
        """Ends mixed precision, whose rounding the device does not have. Returns what undoes it."""
        policies = [(layer, layer.dtype_policy) for layer in self.walk(model)]
        mixed = [(layer, policy) for layer, policy in policies if policy.name.startswith("mixed_")]
        for layer, _ in mixed:
            self.set_policy(layer, "float32")

        def undo() -> None:
            for layer, policy in mixed:
                self.set_policy(layer, policy)

        return undo

    def variable(self, weight: Any) -> tf.Variable:
        """The TensorFlow variable behind a Keras weight."""
        raise NotImplementedError

    def add_state(self, model: Any, name: str, shape: list[int], dtype: str) -> Any:
        """Adds a zeroed, non-trainable weight to a built model. Checkpoints know it by `name`."""
        raise NotImplementedError

    def remove_state(self, model: Any, name: str, weight: Any) -> None:
        weights = vars(model).get("_non_trainable_weights") or model._non_trainable_variables
        del weights[[id(one) for one in weights].index(id(weight))]
        tf_private.untrack(model, name)

    def copy_own_state(self, source: Any, target: Any) -> None:
        """Everything of one layer that its config leaves out."""
        if hasattr(source, "set_vocabulary"):
            target.set_vocabulary(source.get_vocabulary())
        for theirs, ours in zip(self.own_weights(source), self.own_weights(target), strict=True):
            ours.assign(theirs)
        target.activity_regularizer = source.activity_regularizer
        if hasattr(target, "finalize_state"):  # Normalization caches its statistics.
            target.finalize_state()

    def call_losses(self, layer: Any) -> list[tf.Tensor]:
        """The layer's own list of the losses that its last call added."""
        raise NotImplementedError

    def inherited_training(self, model: Any) -> Any:
        """The `training` of the call in progress, for a `call` without such a parameter."""
        raise NotImplementedError

    def input_structure(self, model: Any) -> Any:
        """A nest of things with a shape and a dtype, or None if the model does not know."""
        raise NotImplementedError

    def safe_mode(self) -> Any:
        """Inside it, loading runs no code from the file, whatever its format."""
        return importlib.import_module(
            f"{self.package}.src.saving.serialization_lib"
        ).SafeModeScope()

    def forget_traces(self, model: Any) -> None:
        model.train_function = model.test_function = model.predict_function = None

    def training_of(self, model: Any, call: Any, args: Any, kwargs: dict[str, Any]) -> bool | None:
        """None if the caller did not say."""
        given = inspect.signature(call).bind_partial(*args, **kwargs).arguments
        training = given.get("training", kwargs.get("training"))
        if training is None:
            training = self.inherited_training(model)
        if tf.is_tensor(training):
            training = tf.get_static_value(training)
            if training is None:
                raise QatError("a quantized model needs training=True or False, not a tensor")
        return None if training is None else bool(training)


class Keras3(Keras):
    package = "keras"

    def _weights(self, layer: Any) -> list[Any]:
        return [*layer._trainable_variables, *layer._non_trainable_variables]

    def set_policy(self, layer: Any, policy: Any) -> None:
        layer.dtype_policy = policy

    def variable(self, weight: Any) -> tf.Variable:
        return weight._value

    def add_state(self, model: Any, name: str, shape: list[int], dtype: str) -> Any:
        locked, model._tracker.locked = model._tracker.locked, False
        weight = model.add_weight(
            shape,
            "zeros",
            dtype,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=name,
        )
        model._tracker.locked = locked
        tf_private.track(model, name, weight)
        return weight

    def copy_own_state(self, source: Any, target: Any) -> None:
        super().copy_own_state(source, target)
        for theirs, ours in zip(self.own_weights(source), self.own_weights(target), strict=True):
            ours.trainable, ours.constraint = theirs.trainable, theirs.constraint
            ours.regularizer = theirs.regularizer

    def call_losses(self, layer: Any) -> list[tf.Tensor]:
        return layer._losses

    def inherited_training(self, model: Any) -> Any:
        state = importlib.import_module("keras.src.backend.common.global_state")
        context = state.get_global_attribute("current_call_ctx")
        return context and context.get_value("training")

    def input_structure(self, model: Any) -> Any:
        functional = getattr(model, "_functional", None) or model
        return getattr(functional, "_inputs_struct", None)


class TfKeras(Keras):
    package = "tf_keras"

    def set_policy(self, layer: Any, policy: Any) -> None:
        layer._set_dtype_policy(policy)

    def _weights(self, layer: Any) -> list[Any]:
        weights = (*layer._trainable_weights, *layer._non_trainable_weights)
        return [weight for weight in weights if hasattr(weight, "assign")]  # Not lookup tables.

    def variable(self, weight: Any) -> tf.Variable:
        return weight

    def add_state(self, model: Any, name: str, shape: list[int], dtype: str) -> Any:
        # To see if the name is taken, a functional model would list all its layers' weights.
        with mock.patch.dict(vars(model), _lookup_dependency=lambda *_: None):
            return model.add_weight(
                name,
                shape,
                dtype,
                "zeros",
                trainable=False,
                experimental_autocast=False,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def copy_own_state(self, source: Any, target: Any) -> None:
        if len(source._callable_losses) != len(target._callable_losses):
            raise ValueError(f"{source.name} has losses or regularizers that its config does not")
        if getattr(source, "synchronized", False):  # A batch norm's config forgets it.
            target.synchronized, target.fused = True, False
        super().copy_own_state(source, target)

    def call_losses(self, layer: Any) -> list[tf.Tensor]:
        return layer._eager_losses

    def inherited_training(self, model: Any) -> Any:
        utils = importlib.import_module("tf_keras.src.engine.base_layer_utils")
        return utils.call_context().training

    def input_structure(self, model: Any) -> Any:
        if getattr(model, "_is_graph_network", False):
            return model._nested_inputs
        return model._get_save_spec(dynamic_batch=True)


# tf-keras first: under `qat run`, the name `keras` means it too.
VERSIONS = {version.package: version for version in (TfKeras(), Keras3())}


def version_of(model: Any) -> Keras:
    for package, version in VERSIONS.items():
        if package in sys.modules and isinstance(model, version.module.layers.Layer):
            backend = version.module.backend.backend()
            if backend != "tensorflow":
                raise QatError(
                    f"qat needs Keras on TensorFlow, not on {backend}; set KERAS_BACKEND=tensorflow"
                )
            return version
    raise QatError(f"expected a Keras model, not {type(model).__name__}")
