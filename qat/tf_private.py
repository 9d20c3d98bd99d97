"""Every use of TensorFlow's private API, so that an upgrade has one file to check."""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager import record, tape
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import (
    Function as PolymorphicFunction,
)
from tensorflow.python.framework import convert_to_constants, op_def_registry, tensor_shape
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import control_flow_state, control_flow_util
from tensorflow.python.saved_model import save_context

Function = TypeVar("Function", bound=Callable[..., Any])


def repoint(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def is_saving() -> bool:
    return bool(save_context.in_save_context())


def is_making_concrete() -> bool:
    """Whether `get_concrete_function` is tracing, as it does for a signature that will be saved."""
    code = PolymorphicFunction.get_concrete_function.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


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


@contextlib.contextmanager
def _no_zeros_for_our_ops() -> Iterator[None]:
    """tf.gradients makes zeros for every unread output, and the native ops have up to ten each."""
    original = control_flow_state.ZerosLike

    def zeros_like(op: tf.Operation, index: int) -> tf.Tensor | None:
        return None if op.type.startswith("Qat") else original(op, index)

    with mock.patch.object(control_flow_state, "ZerosLike", zeros_like):
        yield


def record_on_tapes(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    variables: Sequence[tf.Variable],
) -> None:
    """Shows tapes a stretch of graph as one op, to be differentiated as it is by then."""
    for variable in variables:
        tape.variable_accessed(variable)
    sources = [*inputs, *(variable.handle for variable in variables)]

    def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
        with record.stop_recording(), _no_zeros_for_our_ops():
            results = tf.gradients(
                list(outputs), sources, list(gradients), stop_gradients=list(inputs)
            )
        if record.could_possibly_record():  # An outer tape wants second-order gradients.
            dense = [result for result in results if isinstance(result, tf.Tensor)]
            record_on_tapes(dense, [*inputs, *(g for g in gradients if g is not None)], variables)
        return results

    record.record_operation("QatRewritten", list(outputs), sources, backward)


def leave_strategy() -> None:
    """For the rest of the function that is being traced."""
    tf.compat.v1.get_default_graph()._distribution_strategy_stack = []


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """XLA computes all of these before it reads any, and does not compute them again."""
    results = xla.optimization_barrier(*tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return results


def widening_product(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[x.shape.rank - 1], rhs_contracting_dimensions=[0]
    )
    return xla.dot_general(x, matrix, axes, preferred_element_type=tf.float32, use_v2=True)


def widening_convolution(x: tf.Tensor, kernel: tf.Tensor, *geometry: Any) -> tf.Tensor:
    """`geometry` is the strides, paddings, input and kernel dilations, and groups."""
    axes = xla_data_pb2.ConvolutionDimensionNumbers(
        input_feature_dimension=3,
        input_spatial_dimensions=[1, 2],
        kernel_spatial_dimensions=[0, 1],
        kernel_input_feature_dimension=2,
        kernel_output_feature_dimension=3,
        output_feature_dimension=3,
        output_spatial_dimensions=[1, 2],
    )
    *window, groups = geometry
    return xla.conv(
        x, kernel, *window, axes, groups, preferred_element_type=tf.float32, use_v2=True
    )


def is_registered(op_type: str) -> bool:
    return op_def_registry.get(op_type) is not None


def frozen(function: Any) -> tuple[Any, Any]:
    """A concrete function with constants for its variables, and its flat GraphDef."""
    freeze = convert_to_constants.convert_variables_to_constants_v2_as_graph
    return freeze(function, lower_control_flow=False, aggressive_inlining=True)


def argument_names(signature: Any) -> list[str]:
    """In the order of a loaded signature's inputs."""
    return list(signature._arg_keywords)


@contextlib.contextmanager
def plain_shapes() -> Iterator[None]:
    """A shape's sizes are numbers or None, also in a TF1 script, where they are Dimensions."""
    with mock.patch.object(tensor_shape, "_TENSORSHAPE_V2_OVERRIDE", True):
        yield


def is_on_tape() -> bool:
    return bool(record.could_possibly_record())


def variables_read(graph: tf.Graph) -> Sequence[tf.Variable]:
    """By a function so far, whether trainable or not."""
    return list(graph._watched_variables)


_replacing_calls: contextvars.ContextVar[Any] = contextvars.ContextVar("replacing", default=None)


def _has_own_kernel(definition: Any) -> bool:
    """As an LSTM has, for which TensorFlow swaps in cuDNN."""
    return "api_implements" in definition.attr or "_implements" in definition.attr


@functools.cache
def _intercept_concrete_calls() -> None:
    original = ConcreteFunction._call_flat

    def call_flat(self: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        replacement = _replacing_calls.get()
        if not replacement or tf.executing_eagerly() or _has_own_kernel(self.function_def):
            return original(self, tensor_inputs, captured_inputs)
        for variable in self.graph.variables:
            tape.variable_accessed(variable)
            tf.compat.v1.get_default_graph().watch_variable(variable)
        outputs = replacement(self.graph, [*tensor_inputs, *captured_inputs])
        return self.function_type.pack_output(outputs)

    ConcreteFunction._call_flat = call_flat


@contextlib.contextmanager
def concrete_calls_replaced(replacement: Callable[..., list[tf.Tensor]] | None) -> Iterator[None]:
    """In this thread, a traced function's call is `replacement(its graph, its flat arguments)`."""
    _intercept_concrete_calls()
    token = _replacing_calls.set(replacement)
    try:
        yield
    finally:
        _replacing_calls.reset(token)


def body_to_inline(call: tf.Operation) -> tf.Graph | None:
    function = call.graph._get_function(call.get_attr("f").name)
    if _has_own_kernel(function.cached_definition):
        return None
    with call.graph.as_default():  # Where the functions that it calls are known.
        return function.graph or function_def_to_graph(function.cached_definition)


def share_functions(source: tf.Graph, target: tf.Graph) -> None:
    """Makes the bodies of a graph's loops, branches and calls known to another graph."""
    for function in source._functions.values():
        target._add_function_recursive(function)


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
    return control_flow_util.IsInCond(op) or control_flow_util.IsInWhileLoop(op)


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
