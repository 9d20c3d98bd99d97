"""Finds a model's layers and ranges, by tracing each way into it for inference and for training."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS

Planner = Callable[..., Plan]  # From the flat inputs, `training` and `known_paths`.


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


def _unobserved(inference: Plan, training: Plan) -> list[Node]:
    """The layers of inference with a range that training would never see."""
    unseen, found = set(inference.range_keys) - set(training.range_keys), {}
    for node in inference.nodes:
        tensors = (*node.match.inputs, node.match.output)
        if unseen.intersection(key for t in tensors for key in inference.quantizers[t.name].keys):
            found[node.match.ops[-1]] = node
    return [layer for layer in inference.layers if layer.match.ops[-1] in found]


def discover(
    config: Config,
    entries: Sequence[tuple[Planner, Any]],
    other_paths: Iterable[str] = (),
    trains: bool = True,
) -> Discovered:
    """`entries` have their input specs. A rule may also name one of the `other_paths`."""

    def planned(known: dict[str, str]) -> tuple[list[list[Plan]], list[Node]]:
        modes = (False, True)[: 1 + trains]
        pairs = [
            [traced_apart(partial(plan, training=mode, known_paths=known), specs) for mode in modes]
            for plan, specs in entries
        ]
        return pairs, [layer for pair in pairs for layer in _unobserved(pair[0], pair[-1])]

    pairs, unobserved = planned({})
    paths = {
        key: path for pair in pairs[::-1] for plan in pair[::-1] for key, path in plan.paths.items()
    }
    if unobserved:  # Such as a rescaling in front of augmentation. It can stay float in both modes.
        for layer in (layer for layer in unobserved if not KINDS[layer.match.kind].weighted):
            paths.pop(layer.key, None)
        pairs, unobserved = planned(paths)
    plans = [plan for pair in pairs for plan in pair]
    config.require_rules_to_match([*(row.path for plan in plans for row in plan), *other_paths])
    for inference, *_ in pairs:
        if not inference.has_kernels:
            raise QatError(
                "there is nothing to quantize: the model has no float32 convolution or dense "
                f"layer that qat supports and the rules leave in.\n{inference}"
            )
        inference.require_options_met()
    for path in (layer.path for layer in unobserved):
        raise QatError(
            f"{path} computes differently in training, so training would never see the range that "
            "inference needs. Keep it float with "
            f"rules=[qat.Rule({'^' + re.escape(path) + '$'!r}, skip=True)]"
        )
    return Discovered(paths, sorted({key for plan in plans for key in plan.range_keys}))
