"""Sets ranges by running the float model on data."""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from qat import tf_private
from qat.errors import QatError
from qat.frontends.program import Program
from qat.ranges import STATE_SIZE, summarized
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.phase import observing_phase
from qat.rewriters.plan import Plan
from qat.rewriters.values import Value
from qat.tuning import least_error
from qat.tuning.batches import as_batches, refusing_shapes

CLIPPED_SHARE = 2e-7  # Of the values, at each end of a range.


def _tensors(plan: Plan) -> list[tf.Tensor]:
    """For each range key."""
    tensors = {node.key: node.match.output for node in plan.nodes}
    tensors |= {key: tensor for tensor, key, _ in plan.entrances}
    return [tensors[key] for key in plan.range_keys]


def _narrow(plan: Plan) -> dict[str, int]:
    """The rows whose grids have so few codes that clipping pays, by the tensor's name."""
    names = (tensor.name for tensor in _tensors(plan))
    return {name: row for row, name in enumerate(names) if plan.quantizers[name].bits < 8}


def calibrate(program: Program, data: Any, steps: int | None) -> None:
    """Replaces the ranges that inference uses. On any error they stay as they were."""
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise QatError(f"steps is {steps!r}; use an integer of 1 or more")
    endless = (
        isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    if endless and steps is None:
        raise QatError("the dataset repeats forever; say how many batches to read with steps=")
    plans: list[Plan] = []

    @tf.function(input_signature=[tf.nest.flatten(program.input_specs)])
    @tf_private.not_autographed
    def observe(inputs: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        plans.append(plan := program.trace(inputs).plan)
        narrow, values = _narrow(plan), {}

        def watch(tensor: tf.Tensor, value: Value) -> Value:
            if tensor.name in narrow:
                values[tensor.name] = least_error.some_values(value.floats)
            return value

        phase = observing_phase(plan, tf.zeros([len(plan.range_keys), STATE_SIZE]))
        lowering = Lowering(plan, phase, backends_for(plan, exact_floats=True), watch=watch)
        return lowering.observed(), tf.stack([values[name] for name in narrow])

    batches = itertools.islice(as_batches(data, program.input_specs), steps)
    progress = tqdm(batches, "calibrating", steps, leave=False, disable=None, unit="batch")
    traced = observe.get_concrete_function()  # A graph, even if functions run eagerly.
    finite, values, samples = [], least_error.Thinned(), 0
    for batch in progress:
        with refusing_shapes(batch):
            observed, some = (tensor.numpy() for tensor in traced(batch))
        samples += batch[0].shape[0] if batch[0].shape else 1
        if np.isfinite(observed).all():
            finite.append(observed)
            values.add(some)
    if not samples:
        raise QatError("the calibration data is empty")
    if not finite:
        raise QatError("every calibration batch gave NaN or infinity; check the data and weights")
    plan, tensors = plans[0], _tensors(plans[0])
    # An unknown size counts as 1, which errs toward clipping less.
    sizes = np.array([math.prod(n or 1 for n in tensor.shape[1:]) for tensor in tensors])
    beyond = (samples * sizes * CLIPPED_SHARE).astype(int)
    table = summarized(np.stack(finite), beyond * (not plan.config.is_wide))
    for index, (name, row) in enumerate(_narrow(plan).items()):
        some = np.concatenate([batch[index] for batch in values.items])
        table[row, :2] = least_error.narrowed(
            some, table[row, 0], table[row, 1], plan.quantizers[name].bits
        )
    program.ranges.write(plan.range_keys, tf.constant(table))
