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
from qat.tuning.batches import as_batches

CLIPPED_SHARE = 2e-7  # Of the values, at each end of a range.


def _values_per_sample(plan: Plan) -> np.ndarray:
    """For each range key. An unknown size counts as 1, which errs toward clipping less."""
    tensors = {node.key: node.match.output for node in plan.nodes}
    tensors |= {key: tensor for tensor, key, _ in plan.entrances}
    return np.array([math.prod(n or 1 for n in tensors[key].shape[1:]) for key in plan.range_keys])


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
    def observe(inputs: list[tf.Tensor]) -> tf.Tensor:
        plans.append(plan := program.trace(inputs).plan)
        keys = plan.range_keys
        phase = observing_phase(plan, tf.zeros([len(keys), STATE_SIZE]))
        return Lowering(plan, phase, backends_for(plan, exact_floats=True)).observed()

    batches = itertools.islice(as_batches(data, program.input_specs), steps)
    progress = tqdm(batches, "calibrating", steps, leave=False, disable=None, unit="batch")
    traced = observe.get_concrete_function()  # A graph, even if functions run eagerly.
    seen, samples = [], 0
    for batch in progress:
        seen.append(traced(batch).numpy())
        samples += batch[0].shape[0] if batch[0].shape else 1
    if not seen:
        raise QatError("the calibration data is empty")
    finite = [observed for observed in seen if np.isfinite(observed).all()]
    if not finite:
        raise QatError("every calibration batch gave NaN or infinity; check the data and weights")
    beyond = (samples * _values_per_sample(plans[0]) * CLIPPED_SHARE).astype(int)
    table = summarized(np.stack(finite), beyond * (not plans[0].config.is_wide))
    program.ranges.write(plans[0].range_keys, tf.constant(table))
