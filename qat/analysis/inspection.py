"""A plan with its costs, which needs no data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tensorflow as tf

from qat.frontends.program import Program
from qat.litert.float_part import obstacle
from qat.rewriters.dataflow import producers, reachable
from qat.rewriters.plan import Plan, as_table

ASSUMED_SIZE = 224  # For an axis of unknown size, other than the batch.


@dataclass(frozen=True)
class LayerCost:
    path: str
    op: str
    quantized: bool
    note: str  # The widths, or why it stays float.
    share: float  # Of the model's arithmetic.
    reads: tuple[int, ...]  # The layers whose outputs it takes, by index.


@dataclass(frozen=True)
class Island:
    """Connected layers that stay float."""

    layers: tuple[int, ...]
    place: str  # "before", "inside" or "after" the integer network.
    share: float
    converted: int  # The values of one sample that go from integer to float or back around it.


@dataclass(frozen=True, repr=False)
class Inspection:
    inputs: dict[str, str]  # Type and shape, by name.
    outputs: list[str]
    operations: int  # Multiply-adds and other operations on values, for one batch.
    layers: list[LayerCost]
    islands: list[Island]
    obstacle: str | None  # Why it cannot be exported as it is.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self, island: Island) -> str:
        first, count = self.layers[island.layers[0]], len(island.layers)
        return (
            f"{first.path} ({first.op}{f' and {count - 1} more' * (count > 1)}), {island.place} "
            f"the network: {island.share:.1%} of the arithmetic, "
            f"{island.converted:,} values converted"
        )

    def summary(self) -> list[str]:
        quantized = [layer for layer in self.layers if layer.quantized]
        return [
            f"Inputs: {', '.join(f'{name} {kind}' for name, kind in self.inputs.items())}",
            f"Outputs: {', '.join(self.outputs)}",
            f"{len(quantized)} of {len(self.layers)} layers are quantized, with "
            f"{sum(layer.share for layer in quantized):.1%} of {self.operations / 1e6:,.1f} "
            "million operations.",
            *(f"Float island: {self.describe(island)}" for island in self.islands),
            *([f"Cannot be exported: {self.obstacle}"] if self.obstacle else []),
        ]

    def __str__(self) -> str:
        lines = [("layer", "op", "arithmetic", "quantization")]
        for one in self.layers:
            note = one.note if one.quantized else f"float: {one.note}"
            lines.append((one.path, one.op, f"{one.share:.1%}", note))
        return "\n".join([as_table(lines), "", *self.summary()])

    __repr__ = __str__


def _size(tensor: tf.Tensor) -> int:
    return math.prod(size or 1 for size in tensor.shape) if tensor.shape.rank is not None else 1


def _multiply_adds(op: tf.Operation) -> int:
    if op.type == "Conv2DBackpropInput":
        return _size(op.inputs[2]) * _size(op.inputs[1]) // (op.inputs[1].shape[-1] or 1)
    if op.type in ("Conv2D", "Conv3D"):
        return _size(op.outputs[0]) * _size(op.inputs[1]) // (op.inputs[1].shape[-1] or 1)
    if op.type == "DepthwiseConv2dNative":
        return _size(op.outputs[0]) * math.prod(size or 1 for size in op.inputs[1].shape[:2])
    if "MatMul" in op.type or op.type == "Einsum":
        # Each axis is in two of the three tensors, and a batch axis in all of them.
        tensors = [*op.inputs, op.outputs[0]]
        batched = all((tensor.shape.rank or 0) > 2 for tensor in tensors)
        batch = math.prod(size or 1 for size in op.outputs[0].shape[:-2]) if batched else 1
        return math.isqrt(math.prod(map(_size, tensors)) // batch)
    return 0


def _operations(ops: Sequence[tf.Operation]) -> int:
    """A layer without products counts one operation for each value that it reads or writes."""
    values = (t for t in (*ops[0].inputs, *ops[-1].outputs[:1]) if t.dtype.is_floating)
    return sum(map(_multiply_adds, ops)) or max(map(_size, values), default=0)


def _sources(plan: Plan) -> list[dict[int, tf.Tensor]]:
    """For each row, the rows that it reads, with the tensor."""
    row_of = {op: index for index, ops in enumerate(plan.row_ops) for op in ops}

    def behind(op: tf.Operation) -> list[tf.Operation]:
        return [] if op in row_of or op.type == "Shape" else producers(op)

    return [
        {
            row_of[op]: op.outputs[0]
            for op in reachable((p for op in ops for p in producers(op)), behind)
            if row_of.get(op, index) != index
        }
        for index, ops in enumerate(plan.row_ops)
    ]


def _islands(layers: list[LayerCost], sources: list[dict[int, tf.Tensor]]) -> list[Island]:
    readers: list[list[int]] = [[] for _ in layers]
    for index, layer in enumerate(layers):
        for source in layer.reads:
            readers[source].append(index)

    def neighbours(index: int) -> list[int]:
        return [n for n in (*layers[index].reads, *readers[index]) if not layers[n].quantized]

    islands, seen = [], set[int]()
    for start, layer in enumerate(layers):
        if layer.quantized or start in seen:
            continue
        seen.update(members := sorted(reachable([start], neighbours)))
        entering = {s: t for i in members for s, t in sources[i].items() if layers[s].quantized}
        leaving = {i: sources[r][i] for i in members for r in readers[i] if layers[r].quantized}
        place = "inside" if entering and leaving else "before" if leaving else "after"
        converted = sum(map(_size, (*entering.values(), *leaving.values())))
        islands.append(
            Island(tuple(members), place, sum(layers[i].share for i in members), converted)
        )
    return islands


def inspect(program: Program, shapes: Sequence[Sequence[int]] | None = None) -> Inspection:
    """The costs are for inputs of these `shapes`, or for the model's own."""
    specs = tf.nest.flatten(program.input_specs)
    shapes = shapes or [
        [n or (ASSUMED_SIZE if i else 1) for i, n in enumerate(s.shape)] for s in specs
    ]
    traced = program.with_shapes(shapes).wrapped()[1]
    plan = traced.plan
    costs, sources = list(map(_operations, plan.row_ops)), _sources(plan)
    total = sum(costs)
    layers = [
        LayerCost(*row, cost / total, tuple(sorted(reads)))
        for row, cost, reads in zip(plan.rows, costs, sources, strict=True)
    ]
    inputs = {spec.name: f"{spec.dtype.name}{spec.shape.as_list()}" for spec in specs}
    outputs = list(traced.ending.outputs if traced.ending else traced.outputs)
    return Inspection(inputs, outputs, total, layers, _islands(layers, sources), obstacle(traced))
