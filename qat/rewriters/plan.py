"""The Plan: what is quantized, on which grid, and what stays float.

Training, evaluation, checkpoints and export all read it, so they cannot disagree.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import tensorflow as tf

from qat.config import Config, LayerOptions
from qat.errors import QatError
from qat.rewriters.keys import numbered
from qat.rewriters.match import Match
from qat.rewriters.table import KINDS

SKIPPED = "skipped by a rule"


@dataclass(frozen=True)
class Quantizer:
    """A grid: either `fixed`, or covering all the ranges named by `keys`."""

    keys: tuple[str, ...]
    bits: int
    fixed: tuple[float, int] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """A quantized layer, or one of the device's ops for it."""

    match: Match
    key: str
    path: str
    options: LayerOptions
    final: bool  # No layer with a kernel comes after it.


class Entrance(NamedTuple):
    """A float tensor that quantized layers read."""

    tensor: tf.Tensor
    key: str
    weight: tf.Tensor = None  # If it copies one, whose extremes then stand in for a range.


class Row(NamedTuple):
    """One line of the printed plan."""

    path: str
    op: str
    quantized: bool
    note: str  # The widths, or why it stays float.


def as_table(lines: Sequence[Sequence[str]]) -> str:
    """A name from a file could hold a terminal's control codes, so those are escaped."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


@dataclass(frozen=True, eq=False)
class Plan:
    """Iterate for its rows, or print it."""

    config: Config
    layers: tuple[Node, ...]
    nodes: tuple[Node, ...]  # The layers' parts, in an order in which they can run.
    entrances: tuple[Entrance, ...]
    quantizers: Mapping[str, Quantizer]  # By the name of the tensor that lies on the grid.
    paths: Mapping[str, str]  # By key, also of the layers that could be quantized but are not.
    rows: tuple[Row, ...] = ()
    row_ops: tuple[tuple[tf.Operation, ...], ...] = ()

    @cached_property
    def weights(self) -> dict[str, tf.Tensor]:
        """The parameters other than kernels that are rounded, such as a position embedding."""
        return {key: weight for _, key, weight in self.entrances if weight is not None}

    @cached_property
    def range_keys(self) -> list[str]:
        keys = {key for quantizer in self.quantizers.values() for key in quantizer.keys}
        return sorted(keys - self.weights.keys())

    @property
    def has_kernels(self) -> bool:
        return any(KINDS[node.match.kind].weighted for node in self.nodes)

    def labels(self) -> dict[str, str]:
        """For each range key, a name to show: the layer's path and what the tensor is."""
        paths = {node.key: node.path for node in self.nodes}
        first_readers = {t.name: node.path for node in self.nodes[::-1] for t in node.match.inputs}
        paths |= {key: first_readers[tensor.name] for tensor, key, _ in self.entrances}
        counts: Counter[str] = Counter()
        return {
            key: numbered(f"{paths[key]}/{key.rpartition('/')[2]}", "_", counts)
            for key in self.range_keys
        }

    def require_options_met(self) -> None:
        """For the plan of a model's inference."""
        floats = [row for row in self if not row.quantized and row.note != SKIPPED]
        if self.config.strict and floats:
            path, op, _, why = floats[0]
            raise QatError(
                f"strict is set, but {len(floats)} ops stay float. The first is {op} in {path}: "
                f"{why}. Replace them, or allow them with qat.Rule(regex, skip=True)"
            )

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __str__(self) -> str:
        lines = [("layer", "op", "quantization")]
        lines += [(r.path, r.op, r.note if r.quantized else f"float: {r.note}") for r in self]
        quantized = sum(row.quantized for row in self)
        return f"{as_table(lines)}\n{quantized} quantized, {len(self.rows) - quantized} float"

    __repr__ = __str__
