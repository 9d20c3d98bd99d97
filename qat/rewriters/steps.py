"""Lowers one node of a plan onto a backend's ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import tensorflow as tf

from qat.grid import Grid
from qat.kernels.interface import (
    LARGEST_WINDOW,
    Backend,
    Convolution,
    Edge,
    LayerOutput,
    Rounded,
    Window,
)
from qat.rewriters.formulas import formula_of
from qat.rewriters.match import Match
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.patterns.scaling import LayerNorm
from qat.rewriters.plan import Node
from qat.rewriters.values import Value
from qat.rewriters.views import Reshaping, Transposition

Geometry = TypeVar("Geometry", Convolution, Window)


def _is_no_op(match: Match) -> bool:
    return match.kind == "identity" and not match.detail


def may_stay_in_place(match: Match) -> bool:
    """Whether the graph's own ops compute it, from the values of its quantized inputs."""
    rebuilt = isinstance(match.detail, Linear | LayerNorm) or match.kind == "add"
    return not (rebuilt or formula_of(match) or _is_no_op(match))


def unrounded(match: Match, inputs: Sequence[Value], target: Grid) -> tf.Tensor:
    formula = formula_of(match)
    return formula(target, *(x.floats for x in inputs)) if formula else match.output


def _padding_itself(backend: Backend, x: Value, geometry: Geometry) -> tuple[Edge, Geometry]:
    """Saves the copy that a pad in front of the op would make."""
    if x.unpadded is None or any(geometry.paddings):
        return x.edge(backend), geometry
    return x.unpadded[0].edge(backend), replace(geometry, paddings=x.unpadded[1])


def layer(backend: Backend, node: Node, x: Value, target: Grid, *how: Any) -> LayerOutput:
    """`how` is the last arguments of `Backend.layer`."""
    match = node.match
    linear: Linear = match.detail
    if match.kind in ("dense", "transposed_conv"):
        edge, geometry = x.edge(backend), linear.convolution
    else:
        edge, geometry = _padding_itself(backend, x, linear.convolution)
    arguments = replace(
        linear.layer(linear.tensors()),
        convolution=geometry,
        bounds=match.bounds,
        output_size=linear.output_size(match.output),
    ).at_width(node.options.weight_bits, node.options.per_channel, target.active)
    return backend.layer(edge, arguments, target, *how)


def _broadcast(backend: Backend, inputs: Sequence[Value]) -> list[Edge]:
    """Sizes that are unknown on both sides count as equal; the op checks them."""
    a, b = inputs
    if a.shape.as_list() == b.shape.as_list():
        return [a.edge(backend), b.edge(backend)]
    sizes = tf.broadcast_static_shape(a.shape, b.shape)
    shape = tf.broadcast_dynamic_shape(tf.shape(a.floats), tf.shape(b.floats))
    return [Value(sizes, x.grid, tf.broadcast_to(x.floats, shape)).edge(backend) for x in inputs]


def rounded(backend: Backend, match: Match, inputs: Sequence[Value], target: Grid) -> Rounded:
    if match.kind == "add":
        a, b = _broadcast(backend, inputs)
        return backend.add(a, b, target, match.bounds)
    if formula := formula_of(match):
        return backend.apply(formula, [x.edge(backend) for x in inputs], target, match.bounds)
    return backend.quantize(match.output, target, match.bounds)


def _both_ways(match: Match) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The functions for `Backend.move`, if the op leaves the first axis to itself."""
    before, move = [x.shape for x in match.inputs], match.detail
    if isinstance(move, Transposition) and move.order[0] == 0:
        return move, lambda gradient: [move.inverse()(gradient)]
    if isinstance(move, Reshaping) and before[0].rank and move.after:
        there, back = ([-1, *sizes[1:]] for sizes in (move.after, before[0]))
        if all(there) and all(back):
            return lambda x: tf.reshape(x, there), lambda gradient: [tf.reshape(gradient, back)]
    if match.kind == "concat" and (axis := move % before[0].rank):
        sizes = [shape[axis] for shape in before]
        if all(sizes):
            return lambda *xs: tf.concat(xs, axis), lambda gradient: tf.split(gradient, sizes, axis)
    return None


def on_shared_grid(backend: Backend, match: Match, inputs: Sequence[Value], target: Grid) -> Value:
    if _is_no_op(match):
        return inputs[0]
    stretch = max(x.stretch for x in inputs) * (match.detail if match.kind == "dropout" else 1)
    grid = Grid(target.packed) if stretch == 1 else target.stretched(stretch)
    alike = all(x.stretch == stretch for x in inputs) and any(backend in x.edges for x in inputs)
    edge = None
    if match.kind == "max_pool" and math.prod(match.detail.size) <= LARGEST_WINDOW:
        edge = backend.max_pool(*_padding_itself(backend, inputs[0], match.detail))
    elif match.kind in ("average_pool", "resize_bilinear"):
        edge = rounded(backend, match, inputs, grid).edge
    elif alike and (functions := _both_ways(match)):
        edge = backend.move([x.edge(backend) for x in inputs], *functions)
    shape = match.output.shape
    value = (
        Value.of_edge(shape, backend, edge)
        if edge
        else Value(shape, grid, unrounded(match, inputs, grid))
    )
    pads = match.detail if match.kind == "pad" else None
    if pads is not None and len(pads) == 4 and not pads[::3].any():
        value.unpadded = inputs[0], tuple(pads[1:3].reshape(-1).tolist())
    value.stretch = stretch
    return value
