"""Exports a quantized model."""

import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.files import write_atomically
from qat.frontends.program import Program
from qat.litert.verification import Difference, differences, require_agreement
from qat.litert.writer import Writer
from qat.ranges import NO_RANGES, UNROUNDED, observed_rows
from qat.rewriters.plan import Plan
from qat.tuning.batches import first_batch


class Export(NamedTuple):
    content: bytes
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


def exported(
    program: Program,
    integer_io: bool = False,
    batch_size: int | None = None,
    packed: bool | None = None,
    sample: Any = None,
) -> Export:
    """The file's content, once it has run in LiteRT and agreed with the trained model."""
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise QatError(f"batch_size is {batch_size!r}; use an integer of 1 or more")
    wrapped, traced = (program := program.with_batch_size(batch_size)).wrapped()
    if not batch_size and any(
        op.type.startswith("TensorList") for op in wrapped.graph.get_operations()
    ):
        # LiteRT's loops need tensors of known size.
        wrapped, traced = (program := program.with_batch_size(1)).wrapped()
    table = program.ranges.read(traced.plan.range_keys)
    _require_ranges(program, traced.plan, table)
    specs = tf.nest.flatten(program.input_specs)
    # Captured variables come last.
    inputs = dict(zip((spec.name for spec in specs), wrapped.inputs, strict=False))
    batch = None if sample is None else first_batch(sample, program.input_specs)
    written = Writer(wrapped, traced, inputs, table).write(integer_io, packed)
    found = differences(written, wrapped, traced, table, list(inputs.values()), batch)
    require_agreement(found, traced.plan)
    return Export(written.content, found)


def export(program: Program, path: str | os.PathLike[str], **settings: Any) -> None:
    write_atomically(path, exported(program, **settings).content)
