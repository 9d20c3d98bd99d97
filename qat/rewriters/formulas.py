"""The formula for each op without a kernel. Where there is none, the graph's own ops compute it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import tensorflow as tf

from qat.grid import INT8_OFFSET, Grid
from qat.kernels.formulas import Centering, Curve, Mean, Product, UnitLength
from qat.kernels.interface import Formula, Window
from qat.rewriters.match import Match
from qat.rewriters.table import KINDS
from qat.rewriters.views import Move


@dataclass(frozen=True)
class _FromTable:
    kind: str
    detail: Hashable

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        compute = KINDS[self.kind].compute
        return compute(self.detail, *values) if compute else self.detail(*values)  # type: ignore[operator]


@dataclass(frozen=True)
class _AveragePool:
    window: Window

    def __call__(self, target: Grid, *values: tf.Tensor) -> tf.Tensor:
        """LiteRT rounds a tie away from int8's 0, which is not the real 0."""
        average = _FromTable("average_pool", self.window)(target, *values)
        side = tf.sign(average / target.scale + (target.zero_point - INT8_OFFSET))
        nudge = tf.where(target.active, target.scale * (0.25 / math.prod(self.window.size)), 0.0)
        return average + tf.stop_gradient(side * nudge)


def formula_of(match: Match) -> Formula | None:
    if isinstance(match.detail, Curve | Centering):
        return match.detail
    if match.kind == "multiply":
        return Product()
    if match.kind == "l2_norm":
        return UnitLength(match.detail)
    if match.kind == "mean":
        return Mean(*match.detail)
    if match.kind == "average_pool":
        return _AveragePool(match.detail)
    in_table = KINDS[match.kind].compute or isinstance(match.detail, Move)
    return _FromTable(match.kind, match.detail) if in_table else None
