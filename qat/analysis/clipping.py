"""Measures how much of each tensor its grid clips."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from qat import tf_private
from qat.frontends.program import Program
from qat.grid import Grid
from qat.kernels.interface import Backend
from qat.kernels.portable import Portable
from qat.rewriters.lowering import Lowering
from qat.rewriters.phase import Phase, grids

_ROOM = 2.0**20  # Codes on either side.


class _Counting:
    """A Backend that rounds each result a second time, on a grid with the same step and no ends."""

    def __init__(self) -> None:
        self.shares: dict[int, tf.Tensor] = {}  # By the id of the result.

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = getattr(Portable(), name)

        def counted(*arguments: Any) -> Any:
            room = tf.constant([0, _ROOM, 2 * _ROOM, 0])
            result = op(*arguments)
            endless = op(*(Grid(x.packed + room) if isinstance(x, Grid) else x for x in arguments))
            rounded, endless = (getattr(one, "rounded", one) for one in (result, endless))
            clipped = tf.not_equal(rounded.edge.data, endless.edge.data)
            self.shares[id(rounded)] = tf.reduce_mean(tf.cast(clipped, tf.float32))
            return result

        return counted if name in ("quantize", "add", "apply", "layer") else op


def ranges_and_clipping(program: Program) -> Callable[[Sequence[tf.Tensor]], dict[str, tf.Tensor]]:
    """A function from the flat inputs to [low, high, clipped share], by the range's label."""

    @tf.function
    @tf_private.not_autographed
    def measure(inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        plan, backend = program.trace(inputs).plan, _Counting()
        phase = Phase(grids(plan, table := program.ranges.read(plan.range_keys), True))
        seen = Lowering(plan, phase, lambda device: cast(Backend, backend)).observations
        labels = plan.labels()
        return {
            labels[key]: tf.concat([table[row, :2], [backend.shares[id(seen[key][0])]]], 0)
            for row, key in enumerate(plan.range_keys)
        }

    return measure
