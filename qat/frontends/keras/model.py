"""Makes a Keras model quantized: its class becomes a subclass whose `call` is rewritten."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends.keras import saving
from qat.frontends.keras.calls import detached, reattached
from qat.frontends.keras.copying import copy_model
from qat.frontends.keras.names import KerasNames
from qat.frontends.keras.state import State, input_specs
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Program
from qat.frontends.region import Results, call_rewritten, functions_inlined
from qat.kernels.choice import stock_ops_only
from qat.ranges import NO_RANGES, STATE_SIZE, Ranges, observed_rows
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan


class QatModel:
    """What a quantized model's class adds to the float model's. Its names keep clear of theirs."""

    _qat_base: Any
    _qat_state: State
    qat_ranges: dict[str, Any]
    qat_step: Any

    @tf_private.not_autographed
    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        state: State = self._qat_state
        calls = state.calls
        logs = tf_private.autographed(self._qat_base.train_step.__get__(self))(*args, **kwargs)
        state.steps_call_model |= state.calls > calls  # Later steps may reuse a trace.
        if not state.steps_call_model:
            raise QatError(
                "this model's train_step never calls the model itself, so it would train in float. "
                "Let it call self(x, training=True), or quantize the models that it calls instead"
            )
        return logs

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Keras traces before it saves, and a SavedModel must load without qat."""
        with stock_ops_only():
            return self._qat_base.export(self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return saving.to_config(_float_view(self), self._qat_state)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return _convert(*saving.from_config(config, custom_objects))

    def save_own_variables(self, store: Any) -> None:
        saving.save_variables(self, _state_weights(self), store)

    def load_own_variables(self, store: Any) -> None:
        saving.load_variables(self, _state_weights(self), store)


def _state_weights(model: Any) -> dict[str, Any]:
    return {**model.qat_ranges, "step": model.qat_step}


def _float_view(model: Any) -> Any:
    """The same layers and weights under the float model's class."""
    view: Any = object.__new__(model._qat_base)
    object.__setattr__(view, "__dict__", vars(model))
    return view


def _ranges(model: Any) -> Ranges:
    variable = version_of(model).variable
    variables = {key: variable(weight) for key, weight in model.qat_ranges.items()}
    return Ranges(variables, variable(model.qat_step))


def _rewritten(model: Any, args: Any, kwargs: dict[str, Any], training: bool) -> Results:
    state = model._qat_state
    float_call = tf_private.autographed(model._qat_base.call.__get__(model))

    def planner(flow: Dataflow) -> Plan:
        plan = make_plan(flow, state.config, KerasNames(model), state.paths)
        if not plan.has_kernels:
            raise QatError(f"this call of the model has no layer that qat can quantize.\n{plan}")
        return plan

    call = functools.partial(detached, model, lambda: float_call(*args, **kwargs))
    return call_rewritten(call, (args, kwargs), planner, _ranges(model), training)


def _eagerly(model: Any, args: Any, kwargs: dict[str, Any], training: bool) -> Results:
    """Only a graph can be rewritten, so an eager call goes through a tf.function."""
    state = model._qat_state
    # Keras reads these flags while tracing.
    key = training, tuple(layer.trainable for layer in version_of(model).walk(model))
    if key not in state.functions:
        body = tf_private.not_autographed(lambda a, k: _rewritten(model, a, k, training))
        state.functions[key] = tf.function(body)
    try:
        with functions_inlined(False):  # Even if the user runs functions eagerly.
            return state.functions[key](args, kwargs)
    except tf.errors.InvalidArgumentError:
        ranges = _ranges(model)
        if training or tf.reduce_any(observed_rows(ranges.read(state.range_keys))):
            raise
        raise QatError(f"the model has no ranges yet: {NO_RANGES}") from None


def _as_tensor(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


@functools.cache
def _quantized_class(base: Any) -> type:
    @tf_private.not_autographed
    @functools.wraps(base.call)  # Keras reads the signature to know what to pass.
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        training = version_of(self).training_of(self, base.call.__get__(self), args, kwargs)
        self._qat_state.calls += 1
        args = tf.nest.map_structure(_as_tensor, args)  # Keras 3 may pass arrays on.
        run = _eagerly if tf.executing_eagerly() else _rewritten
        return reattached(self, run(self, args, kwargs, training), training)

    members = {"call": call, "_qat_base": base, "__module__": __name__}
    return type(base)(QatModel.__name__, (QatModel, base), members)


def _weight_name(key: str) -> str:
    return "qat." + key.replace("/", ".")  # Keras 3 allows no slash in a name.


def _convert(model: Any, state: State) -> Any:
    keras = version_of(model)
    weights = {
        key: keras.add_state(model, _weight_name(key), [STATE_SIZE], "float32")
        for key in state.range_keys
    }
    step = keras.add_state(model, _weight_name("step"), [], "int64")
    vars(model).update(qat_ranges=weights, qat_step=step, _qat_state=state)
    object.__setattr__(model, "__class__", _quantized_class(model.__class__))
    keras.forget_traces(model)
    keras.module.utils.get_custom_objects()[QatModel.__name__] = QatModel  # For copy.deepcopy.
    return model


def quantize(model: Any, config: Config, in_place: bool, example: Any) -> Any:
    keras = version_of(model)
    if not isinstance(model, keras.module.Model):
        raise QatError(f"expected a Keras model, not the layer {model.name}")
    if any(isinstance(layer, QatModel) for layer in keras.walk(model)):
        raise QatError(
            "this model, or a model inside it, is already quantized; quantize the float model once"
        )
    state = State(config, input_specs(model, example))

    def build(unbuilt: Any) -> None:
        def zeros(spec: tf.TensorSpec) -> tf.Tensor:
            return tf.zeros(
                [size or (64 if i else 1) for i, size in enumerate(spec.shape)], spec.dtype
            )

        unbuilt(tf.nest.map_structure(zeros, state.input_specs))

    if not model.built:
        raise QatError("the model has no weights yet; call it on a batch, or load its weights")
    if not in_place:
        model = copy_model(model, build, state.fingerprint)
    state.discover(model)
    return _convert(model, state)


def program(model: Any) -> Program:
    if not isinstance(model, QatModel):
        raise QatError("this model is not quantized; use the one that qat.quantize_model returns")
    state = model._qat_state
    trace = functools.partial(state.trace, _float_view(model))
    return Program(state.input_specs, trace, _ranges(model))


def load(path: str, custom_objects: dict[str, Any] | None, compile: bool) -> Any:
    custom_objects = {**(custom_objects or {}), QatModel.__name__: QatModel}
    keras = saving.version_that_saved(path)
    return keras.module.models.load_model(path, custom_objects=custom_objects, compile=compile)
