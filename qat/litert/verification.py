"""Compares a written file with the trained model, op by op.

The file runs in LiteRT's default interpreter. Each op of the trained model then gets the inputs
that it had there, so that one step's difference in a layer cannot grow in the layers after it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from qat.errors import QatError, first_line
from qat.frontends.pieces import cut, ops_between
from qat.frontends.program import Traced
from qat.litert.running import Runner, real_values
from qat.litert.writer import Written
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.phase import Phase, grids
from qat.rewriters.plan import Plan
from qat.rewriters.values import Value
from qat.tuning.batches import refusing_shapes

_TRIED_SIZES = (224, 16, 1)  # For an axis of unknown size, other than the batch.
_UNPREDICTABLE = ("Random", "NonMaxSuppression", "TopK", "While", "Exit")  # Ties have no one order.
_FLOAT_TOLERANCE = 1e-3  # Of the largest value.
# At 16 bits LiteRT multiplies with 15 bits of a scale, and interpolates its tables. Half a step of
# an 8-bit grid is 128 steps.
_WIDE_STEPS = dict.fromkeys(("sigmoid", "tanh", "softmax", "swish", "gelu"), 128)


class Difference(NamedTuple):
    """Between one tensor in the file and in the trained model."""

    path: str
    op: str
    steps: float  # The largest, in steps of the tensor's grid.
    share: float  # Of the values that differ.
    size: int


def _made_up(plan: Plan, table: tf.Tensor, inputs: Sequence[tf.Tensor]) -> Iterator[list]:
    """Noise that covers the range of each input."""
    rng, ranges = np.random.default_rng(0), dict(zip(plan.range_keys, table.numpy(), strict=True))
    known = {tensor.name: ranges[key][:2] for tensor, key, _ in plan.entrances if key in ranges}
    any_unknown = any(None in tensor.shape[1:] for tensor in inputs)
    for unknown in _TRIED_SIZES[: None if any_unknown else 1]:
        batch = []
        for tensor in inputs:
            shape = [size or (unknown if axis else 1) for axis, size in enumerate(tensor.shape)]
            ends = known.get(tensor.name, (0, 256 if tensor.dtype == tf.uint8 else 2))
            values = rng.uniform(ends[0], ends[1], shape)
            whole = values if tensor.dtype.is_floating else np.floor(values)
            batch.append(whole.astype(tensor.dtype.as_numpy_dtype))
        yield batch


def _as_given(run: Runner, batch: Sequence[np.ndarray]) -> tuple[list, list]:
    """The inputs for a file with integer ones, and the values that those stand for."""
    given, meant = list(batch), list(batch)
    for index, detail in enumerate(run.inputs):
        scale, zero_point = detail["quantization"]
        if scale:
            limits = np.iinfo(detail["dtype"])
            codes = np.clip(np.rint(batch[index] / scale) + zero_point, limits.min, limits.max)
            given[index] = codes.astype(detail["dtype"])
            meant[index] = ((codes - zero_point) * scale).astype(np.float32)
    return given, meant


def _run(written: Written, batches: Iterator[list]) -> tuple[list, list, dict[str, np.ndarray]]:
    """The first batch that the file takes, its outputs, and the real values of its integers."""
    for batch in batches:
        try:
            run = Runner(written.content)
            given, meant = _as_given(run, batch)
            return meant, run(given), real_values(written.content, written.integers)(given)
        except (RuntimeError, ValueError) as error:
            complaint = first_line(error)
    raise QatError(
        f"LiteRT cannot run the exported model: {complaint}. If the model takes only certain "
        "inputs, pass a batch as `sample`"
    )


def _is_predictable(tensor: tf.Tensor, plan: Plan) -> bool:
    """Whether it follows from the quantized tensors before it."""
    rounded = [layer.match.output for layer in plan.layers if layer.match.output is not tensor]
    types = {op.type for op in ops_between(rounded, [tensor])}
    return not any(word in one for one in types for word in _UNPREDICTABLE)


def differences(
    written: Written,
    wrapped: Any,
    traced: Traced,
    table: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    sample: Sequence[Any] | None = None,
) -> list[Difference]:
    """In the order of the plan. This rewrites the graph of `wrapped`."""
    plan = traced.plan
    batches = iter([list(map(np.asarray, sample))]) if sample else _made_up(plan, table, inputs)
    batch, outputs, actual = _run(written, batches)
    names = {node.match.output.name: (node.path, node.match.kind) for node in plan.nodes}
    for node in reversed(plan.nodes):
        for tensor in node.match.inputs:
            if any(tensor is entrance.tensor for entrance in plan.entrances):
                names[tensor.name] = node.path, "input"
    compared = {name for name in actual if names[name][1] != "input"}
    compared |= {e.tensor.name for e in plan.entrances if _is_predictable(e.tensor, plan)}
    gathered = (
        layer.match.output for layer in plan.layers if layer.match.kind in ("gather", "slice")
    )
    compared -= {tensor.name for tensor in gathered if not _is_predictable(tensor, plan)}
    float_outputs = {
        name: (tensor, value)
        for (name, tensor), value in zip(traced.outputs.items(), outputs, strict=False)
        if value.dtype == np.float32
        and not traced.ending
        and (tensor.name in actual or _is_predictable(tensor, plan))
    }
    feeds, expected = {}, {}

    def substitute(tensor: tf.Tensor, value: Value) -> Value:
        if tensor.name not in actual:
            return value
        expected[tensor.name] = value.floats, value.grid.scale
        feeds[tensor.name] = tf.compat.v1.placeholder(tf.float32, value.shape)
        return Value(value.shape, value.grid, feeds[tensor.name])

    with wrapped.graph.as_default():
        backend, kept = backends_for(plan), [tensor for tensor, _ in float_outputs.values()]
        phase = Phase(grids(plan, tf.constant(table.numpy()), True))
        lowering = Lowering(plan, phase, backend, kept, watch=substitute)
        expected = {name: pair for name, pair in expected.items() if name in compared}
        fetches = [list(expected.values()), list(map(lowering.resolve, kept))]
    function = cut(wrapped, [*inputs, *feeds.values()], fetches)
    with refusing_shapes(batch):
        rounded, ends = function(*map(tf.constant, [*batch, *map(actual.get, feeds)]))

    found = [
        _difference(*names[name], actual[name], values.numpy(), float(scale))
        for name, (values, scale) in zip(expected, rounded, strict=True)
    ]
    order = {path: index for index, path in enumerate(dict.fromkeys(n.path for n in plan.nodes))}
    found.sort(key=lambda difference: order[difference.path])
    for (name, (_, value)), end in zip(float_outputs.items(), ends, strict=True):
        step = _FLOAT_TOLERANCE * np.abs(end.numpy()[np.isfinite(end)]).max(initial=1e-3)
        found.append(_difference(name, "output", value, end.numpy(), step))
    return found


def _difference(path: str, op: str, actual: np.ndarray, expected: np.ndarray, step: float) -> Any:
    if actual.shape != expected.shape:
        return Difference(path, op, math.inf, 1.0, expected.size)
    alike = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        steps = np.rint(np.abs(actual[~alike] - expected[~alike]) / step)
    share = np.count_nonzero(steps) / max(expected.size, 1)
    return Difference(
        path, op, np.nan_to_num(steps, nan=math.inf).max(initial=0), share, expected.size
    )


def require_agreement(found: Sequence[Difference], plan: Plan) -> None:
    for path, op, steps, share, _ in found:
        if steps > (_WIDE_STEPS.get(op, 2) if plan.config.is_wide else 1):
            raise QatError(
                f"the exported model differs from the trained one, first in {path} "
                f"({op.replace('_', ' ')}), by up to {steps:g} steps on {share:.1%} of its values. "
                "No file was written. Keep that layer float with a rule that skips it"
            )
