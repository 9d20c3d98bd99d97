"""What a pattern finds in a graph."""

from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from qat.kernels.interface import UNBOUNDED, Bounds
from qat.rewriters.views import View

AFTER_THE_NETWORK = "it comes after the network"


class Refused(Exception):
    """Raised by a pattern whose op must stay float, along with any other `ops` of its layer."""

    def __init__(self, reason: str, ops: tuple[tf.Operation, ...] = (), title: str = "") -> None:
        super().__init__(reason)
        self.reason, self.ops, self.title = reason, ops, title


@dataclass(frozen=True, eq=False)
class Inner:
    """A tensor between two of the device's ops that the graph does not have."""

    name: str
    shape: tf.TensorShape
    op: tf.Operation  # The last op of its layer.

    def consumers(self) -> list[tf.Operation]:
        return []


@dataclass(frozen=True, eq=False)
class Match:
    """Ops that become one op on the device, or the few that `parts.py` makes of them."""

    kind: str
    inputs: tuple[tf.Tensor, ...]  # The float tensors that it reads on a grid.
    ops: tuple[tf.Operation, ...]  # The last one gives the output.
    detail: Any = None  # Whatever this kind needs to be lowered and exported.
    bounds: Bounds = UNBOUNDED
    fused: tuple[str, ...] = ()  # The kinds that were folded into it, in order.
    before: tuple[View, ...] = ()  # From each input to the layout of the device's op.
    after: View = ()  # From that op's result to the output.
    sizes: tuple[int | None, ...] = ()  # Of that result, if `after` changes them.
    result: tf.Tensor = None  # The output, where it is not the last op's first.

    @property
    def output(self) -> tf.Tensor:
        return self.ops[-1].outputs[0] if self.result is None else self.result

    def extended(self, *ops: tf.Operation, kind: str = "", **changes: Any) -> "Match":
        fused = (*self.fused, kind) if kind else self.fused
        return replace(self, ops=self.ops + ops, fused=fused, **changes)


def single(kind: str, op: tf.Operation, detail: Any = None) -> Match:
    """An op whose first input is its only activation."""
    return Match(kind, (op.inputs[0],), (op,), detail)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)
