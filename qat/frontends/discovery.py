"""Finds a model's layers and ranges, by tracing each way into it for inference and for training."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.rewriters.plan import Plan

Planner = Callable[[Sequence[tf.Tensor], bool], Plan]  # From the flat inputs, and `training`.


class Discovered(NamedTuple):
    paths: dict[str, str]  # Of the layers, by key.
    range_keys: list[str]


def traced_apart(function: Callable[[Sequence[tf.Tensor]], Any], specs: Any) -> Any:
    """What `function` returns for the flat inputs, in a graph that is thrown away."""
    results = []

    def body(*inputs: tf.Tensor) -> None:
        tf_private.leave_strategy()  # Or the keys would depend on where the model was quantized.
        results.append(function(inputs))

    tf.compat.v1.wrap_function(body, tf.nest.flatten(specs))
    return results[0]


def _require_observed(inference: Plan, training: Plan) -> None:
    unseen = set(inference.range_keys) - set(training.range_keys)
    for node in inference.nodes:
        tensors = (*node.match.inputs, node.match.output)
        keys = unseen.intersection(
            key for t in tensors for key in inference.quantizers[t.name].keys
        )
        if keys:
            raise QatError(
                f"{node.path} computes differently in training, so training would never see "
                f"the range that inference needs ({min(keys)}). Keep it float with "
                f"rules=[qat.Rule({'^' + re.escape(node.path) + '$'!r}, skip=True)]"
            )


def discover(
    config: Config,
    entries: Iterable[tuple[Planner, Any]],
    other_paths: Iterable[str] = (),
    trains: bool = True,
) -> Discovered:
    """`entries` have their input specs. A rule may also name one of the `other_paths`."""
    pairs = [
        [traced_apart(lambda xs: plan(xs, mode), specs) for mode in (False, True)[: 1 + trains]]  # noqa: B023
        for plan, specs in entries
    ]
    plans = [plan for pair in pairs for plan in pair]
    config.require_rules_to_match([*(row.path for plan in plans for row in plan), *other_paths])
    for inference, *training in pairs:
        if not inference.has_kernels:
            raise QatError(
                "there is nothing to quantize: the model has no float32 convolution or dense "
                f"layer that qat supports and the rules leave in.\n{inference}"
            )
        inference.require_options_met()
        for one in training:
            _require_observed(inference, one)
    paths = {key: path for plan in reversed(plans) for key, path in plan.paths.items()}
    return Discovered(paths, sorted({key for plan in plans for key in plan.range_keys}))
