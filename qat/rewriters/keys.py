"""Names layers by their place in the model. These keys are the checkpoint format.

Op names change with clones and with every rebuild, so they play no part. A layer with a kernel is
anchored at `<the kernel's key>`, or `<the kernel's key>.<n>` where that kernel is used again. Any
other op belongs to the last such layer before it. A key is the anchor and the last thing computed,
numbered from its second time: `conv2d/kernel/relu`, `conv2d/kernel/add_1`. So a ReLU has the same
key whether it is fused, or follows a dropout that only training has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, reachable
from qat.rewriters.extent import after_kernels, before_kernels
from qat.rewriters.match import Match
from qat.rewriters.table import KINDS

CONSTANT = "constant"  # The key of a kernel that is no variable.
START = "start"  # The anchor of ops that come before any kernel.


def numbered(name: str, separator: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}{separator}{counts[name] - 1}"


def _unconnected_parts(
    matches: Sequence[Match], flow: Dataflow
) -> dict[tf.Operation, tf.Operation]:
    """Labels each op between kernels with the first of its part. Inputs and losses join none."""
    inner = before_kernels(matches) & after_kernels(matches, flow)

    def neighbours(op: tf.Operation) -> list[tf.Operation]:
        behind = [tensor.op for tensor in op.inputs if op in flow.consumers(tensor)]
        return [other for other in (*behind, *flow.readers(op)) if other in inner]

    first: dict[tf.Operation, tf.Operation] = {}
    for op in flow.ops:
        if op in inner and op not in first:
            first.update(dict.fromkeys(reachable([op], neighbours), op))
    return first


def assign_keys(
    matches: Sequence[Match],
    flow: Dataflow,
    weight_key: Callable[[tf.Tensor], str],
    start: str = START,
) -> dict[Match, str]:
    """Clones of one network get the same keys."""
    clone_of = _unconnected_parts(matches, flow) if flow.open_ended else {}
    ending_at = defaultdict(list)
    for match in matches:
        ending_at[match.ops[-1]].append(match)
    anchors = [start]
    anchor_of: dict[tf.Operation, int] = {}
    counts: dict[object, Counter[str]] = defaultdict(Counter)  # By clone, or by anchor.
    keys = {}
    for op in flow.ops:
        behind = (anchor_of.get(t.op, 0) for t in op.inputs if flow.is_activation(t))
        anchor_of[op] = max(behind, default=0)
        for match in ending_at.get(op, ()):
            stages = [match.kind, *match.fused]
            if KINDS[match.kind].weighted:
                anchor_of[op], stages[0] = len(anchors), "output"
                uses = counts[clone_of.get(op)]
                anchors.append(numbered(weight_key(match.detail.kernel), ".", uses))
            anchor = anchor_of[op]
            for stage in stages:
                keys[match] = numbered(f"{anchors[anchor]}/{stage}", "_", counts[anchor])
    return keys


def input_key(key: str, match: Match, index: int) -> str:
    """The key for rounding a float tensor on its way into the layer `key`."""
    stem = key.rpartition("/")[0] + "/" if KINDS[match.kind].weighted else key + "_"
    return stem + (f"input_{index}" if index else "input")
