"""What `qat run` changes in the functions that scripts call, each as its module is imported."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import wrapt

from qat import api, tf_private
from qat.errors import QatError
from qat.frontends.graph import checkpoints
from qat.frontends.graph.record import records_in
from qat.integrations import object_detection, object_detection_tf2

Hook = Callable[[Callable[..., Any], dict[str, Any]], Any]


def _is_quantized(graph: tf.Graph) -> bool:
    return bool(records_in(graph.get_operations()))


def _restore(original: Callable[..., Any], arguments: dict[str, Any]) -> None:
    saver, session, path = arguments["self"], arguments["sess"], arguments["save_path"]
    if session is not None and path and saver.saver_def and _is_quantized(session.graph):
        restore_op = session.graph.as_graph_element(saver.saver_def.restore_op_name)
        if checkpoints.restore_in_place_of_saver(session, restore_op, os.fsdecode(path)):
            return None
    return original()


def _assign_from_checkpoint(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Ranges that an initial checkpoint lacks start fresh, whatever `ignore_missing_vars` says."""
    variables = arguments["var_list"]
    if not isinstance(variables, list | tuple) or not variables:
        return original()
    ours = {n for r in records_in(variables[0].graph.get_operations()) for n in r.variables}
    has = checkpoints.open_checkpoint(arguments["model_path"])[1].has_tensor
    return original(var_list=[v for v in variables if v.op.name not in ours or has(v.op.name)])


def _slim_train(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    latest = arguments["logdir"] and tf.train.latest_checkpoint(arguments["logdir"])
    if latest and _is_quantized(arguments["graph"] or tf.compat.v1.get_default_graph()):
        _, reader = checkpoints.open_checkpoint(latest)
        if checkpoints.kind_of(reader) == "float" and reader.has_tensor("global_step"):
            checkpoints.require_steps_left(
                latest, reader.get_tensor("global_step"), arguments["number_of_steps"]
            )
    return original()


def _stop_at_step(original: Callable[..., Any], arguments: dict[str, Any]) -> None:
    original()
    session, last_step = arguments["session"], tf_private.last_step(arguments["self"])
    for record in records_in(session.graph.get_operations()):
        variables = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        ours = [variable for variable in variables if variable.op.name == record.step_variable]
        step, counts = session.run([tf.compat.v1.train.get_global_step(session.graph), ours])
        if counts == [0]:
            checkpoints.require_steps_left("that was restored", step, last_step)


def _patch(module: str, name: str, hook: Hook) -> None:
    """The hook gets the call's arguments by name, and a function that makes the call.

    That function takes keywords to replace some of the arguments.
    """

    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(wrapped).bind(*args, **kwargs)
        bound.apply_defaults()

        def original(**changes: Any) -> Any:
            bound.arguments.update(changes)
            return wrapped(*bound.args, **bound.kwargs)

        return hook(original, {"self": instance, **bound.arguments})

    wrapt.register_post_import_hook(lambda m: wrapt.wrap_function_wrapper(m, name, wrapper), module)


def install(delay: int | None) -> None:
    _patch("tensorflow.python.training.saver", "Saver.restore", _restore)
    _patch(
        "tensorflow.python.training.basic_session_run_hooks",
        "StopAtStepHook.after_create_session",
        _stop_at_step,
    )
    _patch("tf_slim.ops.variables", "assign_from_checkpoint", _assign_from_checkpoint)
    _patch("tf_slim.learning", "train", _slim_train)
    _patch(
        "object_detection.builders.graph_rewriter_builder",
        "build",
        lambda _, given: object_detection.build_graph_rewriter(
            given["graph_rewriter_config"], given["is_training"]
        ),
    )
    for module, name, hook in object_detection_tf2.Hooks().table():
        _patch(module, name, hook)
    if delay is not None:

        def rewrite_first(original: Callable[..., Any], _: dict[str, Any]) -> Any:
            api.create_training_graph(quant_delay=delay)
            return original()

        def require_rewritten(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
            if not _is_quantized(arguments["graph"] or tf.compat.v1.get_default_graph()):
                raise QatError("--delay needs a script that calls model_deploy.optimize_clones")
            return original()

        _patch("deployment.model_deploy", "optimize_clones", rewrite_first)
        _patch("tf_slim.learning", "train", require_rewritten)
