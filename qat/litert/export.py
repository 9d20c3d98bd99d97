"""Exports a quantized model."""

import os

import tensorflow as tf

from qat.errors import QatError
from qat.files import write_atomically
from qat.frontends.program import Program
from qat.litert.writer import Writer
from qat.ranges import NO_RANGES, UNROUNDED, observed_rows


def export(program: Program, path: str | os.PathLike[str], integer_io: bool) -> None:
    wrapped, traced = program.wrapped()
    plan, step = traced.plan, program.ranges.step.numpy()
    table = program.ranges.read(plan.range_keys)
    unrounded = [
        key for key, row in zip(plan.range_keys, table, strict=True) if row[2] == UNROUNDED
    ]
    if unrounded:
        raise QatError(
            f"the contrib checkpoint had no range for {len(unrounded)} tensors, such as "
            f"{unrounded[0]}; continue training from it for a few steps, and export that"
        )
    if not tf.reduce_all(observed_rows(table)):
        raise QatError(f"the model has no ranges yet: {NO_RANGES}")
    if step < plan.config.delay:
        raise QatError(
            f"the model is at step {step} of its delay of {plan.config.delay}, so it has only run "
            "in float; train past the delay, or quantize with a shorter one"
        )
    names = [spec.name for spec in tf.nest.flatten(program.input_specs)]
    inputs = dict(zip(names, wrapped.inputs, strict=False))  # Captured variables come last.
    write_atomically(path, Writer(wrapped, traced, inputs, table).write(integer_io))
