"""The Plan: what is quantized, on which grid, and what stays float.

Training, evaluation, checkpoints and export all read it, so they cannot disagree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from qat.config import Config, LayerOptions
from qat.rewriters.match import Match
from qat.rewriters.table import KINDS


@dataclass(frozen=True)
class Quantizer:
    """A grid: either `fixed`, or covering all the ranges named by `keys`."""

    keys: tuple[str, ...]
    bits: int
    fixed: tuple[float, int] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """A quantized layer."""

    match: Match
    key: str
    path: str
    options: LayerOptions
    final: bool  # No layer with a kernel comes after it.


class Entrance(NamedTuple):
    """A float tensor that quantized layers read."""

    tensor: tf.Tensor
    key: str


class Row(NamedTuple):
    """One line of the printed plan."""

    path: str
    op: str
    quantized: bool
    note: str  # The widths, or why it stays float.


@dataclass(frozen=True, eq=False)
class Plan:
    """Iterate for its rows, or print it."""

    config: Config
    nodes: tuple[Node, ...]  # In an order in which they can run.
    entrances: tuple[Entrance, ...]
    quantizers: Mapping[str, Quantizer]  # By the name of the tensor that lies on the grid.
    paths: Mapping[str, str]  # By key, also of the layers that could be quantized but are not.
    rows: tuple[Row, ...]

    @property
    def range_keys(self) -> list[str]:
        return sorted({key for quantizer in self.quantizers.values() for key in quantizer.keys})

    @property
    def has_kernels(self) -> bool:
        return any(KINDS[node.match.kind].weighted for node in self.nodes)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __str__(self) -> str:
        lines = [("layer", "op", "quantization")]
        lines += [(r.path, r.op, r.note if r.quantized else f"float: {r.note}") for r in self]
        first, second = (max(len(line[column]) for line in lines) for column in (0, 1))
        table = [f"{path:{first}}  {op:{second}}  {note}" for path, op, note in lines]
        quantized = sum(row.quantized for row in self)
        return "\n".join([*table, f"{quantized} quantized, {len(self.rows) - quantized} float"])

    __repr__ = __str__
