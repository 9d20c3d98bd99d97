"""Exports a quantized model."""

import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.files import write_atomically
from qat.frontends.collection import collector_paused
from qat.frontends.pieces import cut
from qat.frontends.program import Program, Traced
from qat.litert.float_part import converted, obstacle
from qat.litert.suppression import cut_off_padding
from qat.litert.verification import Difference, differences, require_agreement
from qat.litert.writer import Writer, Written
from qat.ranges import NO_RANGES, UNROUNDED, observed_rows
from qat.rewriters.plan import Plan


class Export(NamedTuple):
    written: Written
    differences: list[Difference]


def _require_ranges(program: Program, plan: Plan, table: tf.Tensor) -> None:
    unrounded = np.array(plan.range_keys)[table[:, 2].numpy() == UNROUNDED]
    if len(unrounded):
        raise QatError(
            f"the contrib checkpoint had no range for {len(unrounded)} tensors, such as "
            f"{unrounded[0]}; continue training from it for a few steps, and export that"
        )
    if not tf.reduce_all(observed_rows(table)):
        raise QatError(f"the model has no ranges yet: {NO_RANGES}")
    if (step := program.ranges.step.numpy()) < plan.config.delay:
        raise QatError(
            f"the model is at step {step} of its delay of {plan.config.delay}, so it has only run "
            "in float; train past the delay, or quantize with a shorter one"
        )


def _traced(program: Program, batch_size: int | None) -> tuple[Program, Any, Traced]:
    wrapped, traced = (program := program.with_batch_size(batch_size)).wrapped()
    has_loop = any(op.type.startswith("TensorList") for op in wrapped.graph.get_operations())
    # LiteRT's loops need tensors of known size.
    return _traced(program, 1) if has_loop and not batch_size else (program, wrapped, traced)


@collector_paused()
def exported(
    program: Program,
    integer_io: bool = False,
    batch_size: int | None = None,
    packed: bool | None = None,
    sample: Any = None,
) -> Export:
    """The file's content, once it has run in LiteRT and agreed with the trained model.

    `sample` is a batch of the flat inputs.
    """
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise QatError(f"batch_size is {batch_size!r}; use an integer of 1 or more")
    program, wrapped, traced = _traced(program, batch_size)
    if problem := obstacle(traced):
        raise QatError(problem)
    table = program.ranges.read(traced.plan.range_keys)
    _require_ranges(program, traced.plan, table)
    specs = tf.nest.flatten(program.input_specs)
    # Captured variables come last.
    inputs = dict(zip((spec.name for spec in specs), wrapped.inputs, strict=False))
    if sample is not None:
        sample = program.smallest(sample) if program.flat_specs[0].shape[0] else sample
    written = Writer(wrapped, traced, inputs, table).write(integer_io, packed)
    found = differences(written, wrapped, traced, table, list(inputs.values()), sample)
    require_agreement(found, traced.plan)
    return Export(written, found)


def in_float(program: Program) -> bytes:
    """The float model as a .tflite file, to compare with."""
    wrapped, traced = _traced(program, None)[1:]
    inputs = wrapped.inputs[: len(program.flat_specs)]
    return converted(
        cut(wrapped, inputs, list(traced.outputs.values()), cut_off_padding),
        "So there is no report",
    )


def export(program: Program, path: str | os.PathLike[str], **settings: Any) -> None:
    write_atomically(path, exported(program, **settings).written.content)
