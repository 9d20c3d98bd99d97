"""Splits each layer of a plan into the ops that the device runs for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from qat.kernels.formulas import Centering
from qat.kernels.interface import UNBOUNDED
from qat.rewriters.match import Inner, Match
from qat.rewriters.plan import Node
from qat.rewriters.views import Move, Reshaping, Transposition, sizes_of

_MOVES = {Transposition: "transpose", Reshaping: "reshape"}


def _inner(match: Match, name: str, sizes: Sequence[int | None]) -> Inner:
    return Inner(f"{match.output.name}#{name}", tf.TensorShape(sizes), match.ops[-1])


def _moving(layer: Node, name: str, move: Move, x: tf.Tensor, result: tf.Tensor = None) -> Node:
    if result is None:
        result = _inner(layer.match, name, move.sizes(sizes_of(x)))
    match = Match(_MOVES[type(move)], (x,), layer.match.ops, move, result=result)
    return replace(layer, match=match, key=f"{layer.key}.{name}")


def _with_moves(layer: Node) -> Iterator[Node]:
    match, inputs = layer.match, list(layer.match.inputs)
    for index, view in enumerate(match.before):
        for count, move in enumerate(view):
            yield (part := _moving(layer, f"input_{index}_{count}", move, inputs[index]))
            inputs[index] = part.match.output
    x = _inner(match, "result", match.sizes) if match.after else match.output
    yield replace(layer, match=replace(match, inputs=tuple(inputs), before=(), after=(), result=x))
    for count, move in enumerate(match.after, 1):
        result = match.output if count == len(match.after) else None
        yield (part := _moving(layer, f"output_{count}", move, x, result))
        x = part.match.output


def _layer_norm(layer: Node) -> Iterator[Node]:
    """LiteRT has no layer norm. Its L2 norm sums the squares in int32, as no other way does."""
    match, (x,) = layer.match, layer.match.inputs
    norm, sizes = match.detail, sizes_of(x)
    options = replace(layer.options, activation_bits=max(layer.options.activation_bits, 8))

    def part(kind: str, name: str, inputs: tuple, detail: object, shape: Sequence) -> Node:
        inner = Match(kind, inputs, match.ops, detail, UNBOUNDED, result=_inner(match, name, shape))
        return replace(layer, match=inner, key=f"{layer.key}.{name}", options=options)

    yield (mean := part("mean", "mean", (x,), norm.reduction, (*sizes[:-1], 1)))
    yield (centered := part("subtract", "centered", (x, mean.match.output), Centering(), sizes))
    yield (unit := part("l2_norm", "unit", (centered.match.output,), norm.added_square, sizes))
    scaling = replace(match, kind="scale", inputs=(unit.match.output,), detail=norm.scaling)
    yield from _with_moves(replace(layer, match=scaling))


def _undoes(move: Match, earlier: Match | None) -> bool:
    if earlier is None or move.kind != earlier.kind or type(move.detail) not in _MOVES:
        return False
    before = sizes_of(earlier.inputs[0])
    return type(earlier.detail) in _MOVES and move.detail == earlier.detail.inverse(before)


def split(layers: Sequence[Node]) -> list[Node]:
    """A move that undoes the one before it, as between channels-first layers, is dropped."""
    nodes: list[Node] = []
    producers: dict[str, Match | None] = {}
    for layer in layers:
        for node in (_layer_norm if layer.match.kind == "layer_norm" else _with_moves)(layer):
            match = node.match
            earlier = producers.get(match.inputs[0].name) if match.inputs else None
            if earlier and _undoes(match, earlier):
                match = replace(match, kind="identity", inputs=earlier.inputs, detail=None)
                earlier = producers.get(match.inputs[0].name)
            producers[match.output.name] = earlier if match.kind == "identity" else match
            if match.kind in ("scale", "batch_norm"):  # Its kernel of ones then loses nothing.
                node = replace(node, options=replace(node.options, weight_bits=8, per_channel=True))
            nodes.append(replace(node, match=match))
    return nodes
