"""Restores float, contrib and our own checkpoints into a rewritten graph.

It only feeds and runs assignments that the graph has, so the graph may be finalized.
"""

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends.graph import contrib
from qat.frontends.graph.record import Record, range_variable, records_in
from qat.ranges import STATE_SIZE
from qat.rewriters.dataflow import constant, reachable, skip_identities

_ASSIGNMENTS = ("Assign", "AssignVariableOp")


class Target(NamedTuple):
    """One variable to restore: run `assignment`, with its value fed to `source`."""

    saved_name: str
    assignment: tf.Operation
    source: tf.Tensor
    part: tuple[slice, ...] = ()  # Of a partitioned variable.

    @property
    def variable(self) -> str:
        return skip_identities(self.assignment.inputs[0]).op.name


def open_checkpoint(path: str | os.PathLike[str]) -> tuple[str, Any]:
    """The prefix and a reader, from a prefix, one of a checkpoint's files, or a train directory."""
    prefix = os.fspath(path)
    try:
        if tf.io.gfile.isdir(prefix) and not tf.io.gfile.exists(prefix + ".index"):
            prefix = tf.train.latest_checkpoint(prefix) or prefix
        prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", prefix)
        return prefix, tf.compat.v1.train.NewCheckpointReader(prefix)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        reason = getattr(error, "message", error)
        raise QatError(f"{os.fspath(path)} is not a readable checkpoint: {reason}") from None


def kind_of(reader: Any) -> str:
    names = reader.get_variable_to_shape_map()
    if any(name.endswith(range_variable("")) for name in names):
        return "qat"
    return "contrib" if any(map(contrib.is_contrib_variable, names)) else "float"


def state_values(record: Record, reader: Any) -> dict[str, Any]:
    """The values for a record's variables, from a checkpoint of any kind."""
    widths = record.config.widths()
    values: dict[str, Any] = {
        range_variable(key): np.zeros(STATE_SIZE, np.float32) for key in record.ranges
    }
    values |= {
        record.step_variable: np.int64(0),
        record.widths_variable: np.array([widths.encode()], object),
    }
    if kind_of(reader) == "contrib":
        ranges = contrib.imported_ranges(reader, record.ranges)
        values |= {range_variable(key): state for key, state in ranges.items()}
        if reader.has_tensor(contrib.STEP):
            values[record.step_variable] = reader.get_tensor(contrib.STEP)
    return values | {name: reader.get_tensor(name) for name in values if reader.has_tensor(name)}


def require_same_widths(checkpoint: str, trained: str, config: Config) -> None:
    if trained != config.widths():
        raise QatError(
            f"{checkpoint} was trained with {trained}, but is now given {config.widths()}; "
            "evaluate it with the options that it was trained with"
        )


def _require_fit_for_evaluation(record: Record, values: dict[str, Any], prefix: str) -> None:
    require_same_widths(prefix, values[record.widths_variable][0].decode(), record.config)
    missing = [key for key in record.ranges if values[range_variable(key)][2] == 0]
    if 0 < len(missing) < len(record.ranges):
        raise QatError(
            f"{prefix} has no range for {missing[0]}, because the training graph did not round "
            "that tensor; build both graphs alike there, or skip the layer in both with a qat.Rule"
        )
    if missing:
        raise QatError(
            f"{prefix} has no range for {len(missing)} of {len(record.ranges)} tensors, such as "
            f"{missing[0]}; train it quantized for at least one step, or evaluate it in float"
        )


def _can_start_fresh(graph: tf.Graph) -> dict[str, tf.Variable]:
    """The global step, and what the optimizer added after the rewrite. The rest is the model."""
    keys = tf.compat.v1.GraphKeys
    variables = {v.op.name: v for v in graph.get_collection(keys.GLOBAL_VARIABLES)}
    ours = {record.widths_variable for record in records_in(graph.get_operations())}
    later = itertools.takewhile(lambda name: name not in ours, reversed(variables)) if ours else ()
    trainable = {variable.op.name for variable in graph.get_collection(keys.TRAINABLE_VARIABLES)}
    names = {*later, "global_step"} - trainable
    return {name: variable for name, variable in variables.items() if name in names}


def _state_for(
    graph: tf.Graph, prefix: str, reader: Any, targets: Sequence[Target]
) -> dict[str, Any]:
    restored = {target.variable for target in targets}
    state: dict[str, Any] = {}
    for record in records_in(graph.get_operations()):
        if restored.intersection(record.variables):
            state |= state_values(record, reader)
            if not record.training:
                _require_fit_for_evaluation(record, state, prefix)
    return state


def restore_targets(session: Any, path: str | os.PathLike[str], targets: Sequence[Target]) -> None:
    """On an error, no variable has changed."""
    prefix, reader = open_checkpoint(path)
    _assign(session, prefix, reader, targets, _state_for(session.graph, prefix, reader, targets))


def _assign(
    session: Any, prefix: str, reader: Any, targets: Sequence[Target], state: dict[str, Any]
) -> None:
    absent = [t for t in targets if t.variable not in state and not reader.has_tensor(t.saved_name)]
    fresh = _can_start_fresh(session.graph) if absent else {}
    lost = [target.saved_name for target in absent if target.variable not in fresh]
    if lost:
        raise QatError(
            f"{prefix} lacks {len(lost)} of the model's weights, such as {lost[0]}; it belongs to "
            "another model, or was trained without the moving averages that are asked for"
        )
    feeds, assignments = {}, []
    for target in targets:
        if target.variable in state:
            value = state[target.variable]
        elif reader.has_tensor(target.saved_name):
            value = np.asarray(reader.get_tensor(target.saved_name))[target.part]
        else:
            continue
        expected = _shape_of(target)
        if not expected.is_compatible_with(np.shape(value)):
            raise QatError(
                f"{target.saved_name} has shape {np.shape(value)} in {prefix}, but {expected} in "
                "the model"
            )
        feeds[target.source.name] = value
        assignments.append(target.assignment)
    session.run(assignments, feeds)
    session.run([fresh[target.variable].initializer for target in absent])
    if state and kind_of(reader) == "float":
        logging.info("%s is a float checkpoint, so the quantization ranges start fresh", prefix)
    if absent:
        logging.info(
            "%d variables that are not weights start fresh, such as %s",
            len(absent),
            absent[0].saved_name,
        )


def _shape_of(target: Target) -> tf.TensorShape:
    return tf.TensorShape(skip_identities(target.assignment.inputs[0]).op.get_attr("shape"))


def _part(specification: str) -> tuple[slice, ...]:
    """From a Saver's "8 4 0,2:-", which is the whole shape, then start and length per axis."""
    axes = [axis.split(",") for axis in specification.rpartition(" ")[2].split(":") if axis]
    return tuple(
        slice(None) if a == ["-"] else slice(int(a[0]), int(a[0]) + int(a[1])) for a in axes
    )


def restore_in_place_of_saver(session: Any, restore_op: tf.Operation, path: str) -> bool:
    """Returns False where the Saver itself can do it, as it also knows iterators and tables."""
    steps = [op for op in reachable([restore_op], lambda op: op.control_inputs) if op.inputs]
    targets = []
    for op in steps:
        if (
            op.type in _ASSIGNMENTS
            and (source := skip_identities(op.inputs[1])).op.type == "RestoreV2"
        ):
            name, part = (constant(t)[source.value_index].decode() for t in source.op.inputs[1:])
            targets.append(Target(name, op, source, _part(part)))
    prefix, reader = open_checkpoint(path)
    state = _state_for(session.graph, prefix, reader, targets)
    if not state or all(reader.has_tensor(target.saved_name) for target in targets):
        return False
    if len(steps) > len(targets):
        raise QatError(
            f"{prefix} lacks some of the variables, and this Saver also restores iterators or "
            "tables; restore it once with qat.restore, which takes only the variables"
        )
    _assign(session, prefix, reader, targets, state)
    return True


def targets_of_variables(variables: Sequence[tf.Variable]) -> list[Target]:
    targets = []
    for variable in variables:
        name, part = tf_private.saved_as(variable)
        targets.append(
            Target(name, variable.initializer, variable.initializer.inputs[1], _part(part))
        )
    return targets


def require_steps_left(checkpoint: str, step: int, wanted: int | None) -> None:
    """For a float checkpoint in the train directory, which training would continue from."""
    if wanted and step >= wanted:
        raise QatError(
            f"the float checkpoint {checkpoint} is at step {step} and training stops at step "
            f"{wanted}, so nothing would be trained quantized. Ask for more steps, or start from "
            "it as the initial checkpoint of an empty train directory"
        )
