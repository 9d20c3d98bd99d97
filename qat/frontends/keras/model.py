"""Makes a Keras model quantized: its class becomes a subclass whose `call` is rewritten."""

import functools
from typing import Any

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends.collection import collector_paused
from qat.frontends.keras import distillation, entries, saving, tfmot
from qat.frontends.keras.copying import copy_model
from qat.frontends.keras.state import CALL, State, entry_specs
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Program
from qat.frontends.saved_options import SavedWidths
from qat.kernels.choice import stock_ops_only
from qat.ranges import STATE_SIZE

_WIDTHS = "qat.widths"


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
        with collector_paused():
            logs = tf_private.autographed(self._qat_base.train_step.__get__(self))(*args, **kwargs)
        state.steps_call_model |= state.calls > calls  # Later steps may reuse a trace.
        if not state.steps_call_model:
            raise QatError(
                "this model's train_step never calls the model itself, so it would train in float. "
                "Let it call self(x, training=True), or name what it calls in entry_points"
            )
        return logs

    def qat_program(self) -> Program:
        return entries.program(self, CALL)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Keras traces before it saves, and a SavedModel must load without qat."""
        with stock_ops_only():
            return self._qat_base.export(self, *args, **kwargs)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("save_format") == "h5" or saving.is_legacy(filepath):
            raise QatError(
                "the legacy .h5 format cannot hold a quantized model; save it as .keras, or call "
                "save_weights"
            )
        return self._qat_base.save(self, filepath, *args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        self._qat_state.traces.clear()  # The new kernels may be pruned.
        version_of(self).forget_traces(self)
        try:
            return self._qat_base.load_weights(self, filepath, *args, **kwargs)
        except ValueError as error:
            if not saving.is_legacy(filepath):
                raise
            raise QatError(
                f"{filepath} does not fit the quantized model. If it holds float weights in the "
                "legacy .h5 format, load them into the float model, and quantize that"
            ) from error

    def get_config(self) -> dict[str, Any]:
        return saving.to_config(_float_view(self), self._qat_state)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model, state = saving.from_config(config, custom_objects)
        version_of(model).compute_in_float32(model)
        state.build(model)
        return _convert(model, state)

    def save_own_variables(self, store: Any) -> None:
        saving.save_variables(self, store)

    def load_own_variables(self, store: Any) -> None:
        saving.load_variables(self, store)


def _float_view(model: Any) -> Any:
    """The same layers and weights under the float model's class."""
    view: Any = object.__new__(model._qat_base)
    object.__setattr__(view, "__dict__", vars(model))
    return view


@functools.cache
def _quantized_class(base: Any) -> type:
    @tf_private.not_autographed
    @functools.wraps(base.call)  # Keras reads the signature to know what to pass.
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return entries.call_quantized(self, CALL, base.call.__get__(self), args, kwargs)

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
    tf_private.track(model, _WIDTHS, SavedWidths(state.config))
    vars(model).update(qat_ranges=weights, qat_step=step, _qat_state=state)
    object.__setattr__(model, "__class__", _quantized_class(model.__class__))
    entries.install(model)
    keras.forget_traces(model)
    keras.module.utils.get_custom_objects()[QatModel.__name__] = QatModel  # For copy.deepcopy.
    return model


@collector_paused()
def quantize(model: Any, config: Config, in_place: bool, example: Any, entry_points: Any) -> Any:
    keras = version_of(model)
    if not isinstance(model, keras.module.Model):
        raise QatError(f"expected a Keras model, not the layer {model.name}")
    if any(isinstance(layer, QatModel) or entries.is_wrapped(layer) for layer in keras.walk(model)):
        raise QatError(
            "this model, or a model inside it, is already quantized; quantize the float model "
            "once, or get it back with qat.strip"
        )
    imported = tfmot.unwrapped(model, in_place)
    state = State(imported.with_marks(config), entry_specs(imported.model, example, entry_points))
    if not (model.built or (entry_points and any(map(keras.own_weights, keras.walk(model))))):
        raise QatError("the model has no weights yet; call it on a batch, or load its weights")
    if in_place or imported.model is not model:
        model = imported.model
    else:
        model = copy_model(model, state.build, state.fingerprint)
    restore_policies = keras.compute_in_float32(model)
    try:
        state.discover(model, config)
    except Exception:
        restore_policies()
        raise
    _convert(model, state)
    if imported.ranges:
        imported.write_ranges(model.qat_program())
    return model


def taught_by(model: Any, teacher: Any) -> Any:
    if teacher is not None:
        distillation.require_teacher(teacher, model)
        if CALL not in model._qat_state.entries:
            raise QatError("a teacher needs a model that is called itself; pass its `inputs=` too")
        model._qat_state.teacher = teacher
    return model


def strip(model: Any, in_place: bool) -> Any:
    if not isinstance(model, QatModel):
        raise QatError("this model is not quantized, so there is nothing to strip")
    state, keras = model._qat_state, version_of(model)
    if not in_place:
        return copy_model(_float_view(model), state.build, state.fingerprint)
    entries.uninstall(model)
    for key, weight in saving.state_weights(model).items():
        keras.remove_state(model, _weight_name(key), weight)
    tf_private.untrack(model, _WIDTHS)
    for name in ("qat_ranges", "qat_step", "_qat_state"):
        del vars(model)[name]
    object.__setattr__(model, "__class__", model._qat_base)
    keras.forget_traces(model)
    return model


def load(path: str, custom_objects: dict[str, Any] | None, compile: bool) -> Any:
    custom_objects = {**(custom_objects or {}), QatModel.__name__: QatModel}
    keras = saving.version_that_saved(path)
    return keras.module.models.load_model(path, custom_objects=custom_objects, compile=compile)
