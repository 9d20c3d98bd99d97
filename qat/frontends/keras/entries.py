"""The ways into a quantized model, and a guard on the layers that a step could reach."""

import functools
from collections.abc import Callable
from typing import Any

from qat import tf_private
from qat.errors import QatError
from qat.frontends import region
from qat.frontends.keras import distillation
from qat.frontends.keras.calls import detached, reattached
from qat.frontends.keras.names import KerasNames
from qat.frontends.keras.state import CALL, State, is_layer, target_of
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Program
from qat.ranges import Ranges

_REPLACED = "_qat_replaced"  # On a wrapper: the instance's own attribute that it hides, or None.


def ranges_of(model: Any) -> Ranges:
    variable = version_of(model).variable
    variables = {key: variable(weight) for key, weight in model.qat_ranges.items()}
    return Ranges(variables, variable(model.qat_step))


def program(model: Any, entry: str) -> Program:
    state: State = model._qat_state
    if entry not in state.entries:
        first = next(iter(state.entries))
        raise QatError(f"the model was quantized by its entry points; pass one, as model.{first}")
    return Program(
        state.entries[entry], functools.partial(state.trace, model, entry), ranges_of(model)
    )


def call_quantized(model: Any, entry: str, float_call: Any, args: Any, kwargs: Any) -> Any:
    state: State = model._qat_state
    autographed, keras = tf_private.autographed(float_call), version_of(model)
    if region.is_tracing() or entry not in state.entries:
        return autographed(*args, **kwargs)
    training = keras.training_of(model, float_call, args, kwargs)
    if training is None:  # Steps that call a model's parts seldom say so.
        training = entry != CALL and tf_private.is_on_tape()
    state.calls += 1
    rewriter = region.Rewriter(
        lambda args, kwargs: detached(model, lambda: autographed(*args, **kwargs)),
        lambda flow: state.plan(entry, flow, KerasNames(model)),
        ranges_of(model),
        state.config,
        training,
    )
    # Keras reads the `trainable` flags while tracing.
    key = entry, training, tuple(layer.trainable for layer in keras.walk(model))
    outputs = reattached(model, rewriter(args, kwargs, state.traces, key), training)
    if training and entry == CALL and state.teacher is not None:
        keras.call_losses(model).append(distillation.loss(state.teacher, outputs, args, kwargs))
    return outputs


def _wrap(owner: Any, name: str, run: Callable[..., Any]) -> Any:
    """Gives `owner` its own attribute `name`, which calls `run(original, args, kwargs)`."""
    original = getattr(owner, name)

    @tf_private.not_autographed
    @functools.wraps(original)  # Keras reads the signature to know what to pass.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run(original, args, kwargs)

    setattr(wrapper, _REPLACED, vars(owner).get(name))
    vars(owner)[name] = wrapper
    return wrapper


def _guarded(layer: Any, path: str, call: Any, args: Any, kwargs: Any) -> Any:
    if layer.trainable and tf_private.is_on_tape() and not region.is_tracing():
        raise QatError(
            f"{path} is called around the quantized model, so it would train in float. Name the "
            "layer or method that the step calls, as in qat.quantize_model(model, "
            "entry_points=['generator']). To keep it float, skip it with a rule or freeze it"
        )
    return tf_private.autographed(call)(*args, **kwargs)


def install(model: Any) -> None:
    state: State = model._qat_state
    for layer, path in KerasNames(model).layers_with_kernels():
        if not state.config.for_layer(path).skip:
            _wrap(layer, "call", functools.partial(_guarded, layer, path))
    for entry in filter(None, state.entries):
        target, (parent, _, name) = target_of(model, entry), entry.rpartition(".")
        place = (target, "call") if is_layer(model, target) else (target_of(model, parent), name)
        wrapper = _wrap(*place, functools.partial(call_quantized, model, entry))
        wrapper.qat_program = functools.partial(program, model, entry)


def uninstall(model: Any) -> None:
    for layer in version_of(model).walk(model):
        for name in list(vars(layer)):
            while hasattr(vars(layer).get(name), _REPLACED):
                if hidden := getattr(vars(layer).pop(name), _REPLACED):
                    vars(layer)[name] = hidden


def is_wrapped(layer: Any) -> bool:
    return hasattr(vars(layer).get("call"), _REPLACED)
