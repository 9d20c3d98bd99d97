"""What a pattern finds in a graph."""

from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from qat.kernels.interface import UNBOUNDED, Bounds


class Refused(Exception):
    """Raised by a pattern whose op must stay float. The message is the plan's reason."""


@dataclass(frozen=True, eq=False)
class Match:
    """Ops that become one op on the device."""

    kind: str
    inputs: tuple[tf.Tensor, ...]  # The activations that it reads.
    ops: tuple[tf.Operation, ...]  # The last one gives the output.
    detail: Any = None  # Whatever this kind needs to be lowered and exported.
    bounds: Bounds = UNBOUNDED
    fused: tuple[str, ...] = ()  # The kinds that were folded into it, in order.

    @property
    def output(self) -> tf.Tensor:
        return self.ops[-1].outputs[0]

    def extended(self, *ops: tf.Operation, kind: str = "", **changes: Any) -> "Match":
        fused = (*self.fused, kind) if kind else self.fused
        return replace(self, ops=self.ops + ops, fused=fused, **changes)


def single(kind: str, op: tf.Operation, detail: Any = None) -> Match:
    """An op whose first input is its only activation."""
    return Match(kind, (op.inputs[0],), (op,), detail)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)
