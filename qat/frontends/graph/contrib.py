"""Where tf.contrib.quantize keeps things in a checkpoint."""

import posixpath
import re
from collections import defaultdict
from typing import Any

import numpy as np

from qat.frontends.graph.network import without_clone_scope
from qat.ranges import TRAINING_RATE, UNROUNDED
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS

STEP = "fake_quantization_step"
# A second quantizer in one scope gets a number, which says nothing about whose it is.
_LOW_END = re.compile(r"(.*_quant)(_\d+)?/min")
_OWN_VARIABLE = re.compile(rf".*_quant(_\d+)?/(min|max)(/biased|/local_step)?|{STEP}")


def is_contrib_variable(name: str) -> bool:
    return bool(_OWN_VARIABLE.fullmatch(name))


def _scope(node: Node) -> str:
    op = next((op for op in node.match.ops if op.type != "SpaceToBatchND"), node.match.ops[0])
    return posixpath.dirname(without_clone_scope(op.name))


def _candidates(node: Node, producers: dict[str, Node]) -> list[str]:
    match, scope = node.match, _scope(node)
    if KINDS[match.kind].weighted:
        return [posixpath.join(scope, name) for name in ("conv_quant", "act_quant")]
    own = [f"activation_{match.ops[-1].type}_quant"]
    bypasses = []
    if match.kind == "add":
        own += [] if match.fused else ["post_activation_bypass_quant", "activation_Add_quant"]
        # An add right after a convolution is filed under that layer's parent.
        for tensor in match.inputs:
            source = producers.get(tensor.name)
            while source and source.match.kind == "identity":
                source = producers.get(source.match.inputs[0].name)
            if source and KINDS[source.match.kind].weighted and "relu" not in source.match.fused:
                parent = posixpath.dirname(_scope(source))
                bypasses.append(posixpath.join(parent, "act_quant" if match.fused else "add_quant"))
    return [posixpath.join(scope, name) for name in own] + bypasses


def range_scopes(plan: Plan) -> dict[str, list[str]]:
    """For each range key, the scopes of contrib's range for that tensor, likeliest first."""
    producers = {node.match.output.name: node for node in plan.layers}
    by_key = {node.key: _candidates(node, producers) for node in reversed(plan.layers)}
    return {key: by_key.get(key, []) for key in plan.range_keys}


def imported_ranges(reader: Any, scopes: dict[str, list[str]]) -> dict[str, np.ndarray]:
    """Our range states for a contrib checkpoint. Each covers the ranges of all its clones."""
    found = defaultdict(list)
    for name in reader.get_variable_to_shape_map():
        if low_end := _LOW_END.fullmatch(name):
            ends = [reader.get_tensor(name), reader.get_tensor(name.removesuffix("min") + "max")]
            found[without_clone_scope(low_end[1])].append(ends)
    states = {}
    for key, candidates in scopes.items():
        seen = next((found[scope] for scope in candidates if scope in found), None)
        state = (
            [min(np.min(seen), 0), max(np.max(seen), 0), 1 / TRAINING_RATE, 0]
            if seen
            else [0, 0, UNROUNDED, 0]
        )
        states[key] = np.array(state, np.float32)
    return states
