"""Every use of TensorFlow's private API, so that an upgrade has one file to check."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager import record, tape
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

Function = TypeVar("Function", bound=Callable[..., Any])


def repoint(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def is_saving() -> bool:
    return bool(save_context.in_save_context())


def is_compiling() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def not_autographed(function: Function) -> Function:
    """Keeps AutoGraph out of our code without switching it off for the user's code below."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def autographed(function: Function) -> Function:
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


@contextlib.contextmanager
def hidden_from_tapes() -> Iterator[Callable[[], Sequence[tf.Variable]]]:
    """Stops gradient tapes from recording. Yields a getter of the trainable variables read."""
    with record.stop_recording(), record.VariableWatcher() as watcher:
        yield watcher.watched_variables


def record_on_tapes(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], variables: Sequence[tf.Variable]
) -> None:
    """Shows tapes a stretch of graph as one op, to be differentiated as it is by then."""
    for variable in variables:
        tape.variable_accessed(variable)
    sources = [*inputs, *(variable.handle for variable in variables)]

    def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
        with record.stop_recording():
            results = tf.gradients(
                list(outputs), sources, list(gradients), stop_gradients=list(inputs)
            )
        if record.could_possibly_record():  # An outer tape wants second-order gradients.
            dense = [result for result in results if isinstance(result, tf.Tensor)]
            record_on_tapes(dense, [*inputs, *(g for g in gradients if g is not None)], variables)
        return results

    record.record_operation("QatRewritten", list(outputs), sources, backward)


def handles(variable: tf.Variable) -> list[tf.Tensor]:
    """A variable's handle, or under tf.distribute that of each of its copies."""
    variable = getattr(variable, "_variable", variable)  # Mixed precision wraps variables.
    return [copy.handle for copy in getattr(variable, "values", [variable])]


def captured(placeholder: tf.Tensor) -> tf.Tensor:
    """The outermost tensor that a function's placeholder stands for."""
    tensor = placeholder
    while tf.is_symbolic_tensor(tensor) and tensor.graph.building_function:
        outer = next((outer for outer, inner in tensor.graph.captures if inner is tensor), None)
        if outer is None:
            break
        tensor = outer
    return tensor


def local_copy(variable: tf.Variable) -> tf.Variable:
    """The current replica's copy of a distributed variable."""
    return variable._get() if hasattr(variable, "_get") else variable


def set_attribute(op: tf.Operation, name: str, **value: Any) -> None:
    op._set_attr(name, tf.compat.v1.AttrValue(**value))


def in_control_flow(op: tf.Operation) -> bool:
    """Whether the op is inside a TF1 `cond` or `while_loop`."""
    return op._control_flow_context is not None


def saved_as(variable: tf.Variable) -> tuple[str, str]:
    """A TF1 variable's name in checkpoints, and which part of that tensor it is, if only a part."""
    part = variable._save_slice_info
    return (part.full_name, part.spec) if part else (variable.op.name, "")


def track(parent: Any, name: str, child: Any) -> None:
    """Makes `child` part of the parent's checkpoints, without setting an attribute."""
    parent._track_trackable(child, name)


def untrack(parent: Any, name: str) -> None:
    parent._delete_tracking(name)


def last_step(hook: tf.compat.v1.train.StopAtStepHook) -> int:
    return hook._last_step
