"""Matrix products and einsums: with a weight they are dense layers."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from qat.kernels.interface import Convolution
from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match, require
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.patterns.linear import weighted
from qat.rewriters.views import Sizes, View, inverse, reshaping, sizes_after, sizes_of, transposing

OP_TYPES = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")


class Equation(NamedTuple):
    """One letter for each axis."""

    left: str
    right: str
    output: str


def _equation(op: tf.Operation) -> Equation:
    if op.type == "Einsum":
        text = op.get_attr("equation").decode()
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        first, second = map(op.get_attr, flags)
        text = f"...{'km' if first else 'mk'},...{'nk' if second else 'kn'}->...mn"
    terms = text.replace("->", ",").split(",")
    require(len(terms) == 3, "it has only one operand")
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)
    spelled = [
        term.replace("...", spare[len(spare) - tensor.shape.rank + len(term) - 3 :])
        for term, tensor in zip(terms, (*op.inputs, op.outputs[0]), strict=True)
    ]
    plain = all(len(set(term)) == len(term) for term in spelled)
    everywhere = "".join(spelled)
    require(plain and all(everywhere.count(a) > 1 for a in everywhere), "it is no matrix product")
    return Equation(*spelled)


def _grouped(letters: str, sizes: Sizes, groups: Sequence[str]) -> View:
    """Orders the axes as in `groups`, and merges each group into one axis."""
    view = transposing([letters.index(letter) for group in groups for letter in group])
    merged = []
    for group in groups:
        members = [sizes[letters.index(letter)] for letter in group]
        require(len(members) == 1 or None not in members, "it merges axes of unknown size")
        merged.append(members[0] if len(members) == 1 else math.prod(size or 0 for size in members))
    return (*view, *reshaping(sizes_after(view, sizes), tuple(merged)))


def _only(letters: str, inside: str, outside: str) -> str:
    return "".join(letter for letter in letters if letter in inside and letter not in outside)


def _viewed(match: Match, output: str, groups: Sequence[str]) -> Match:
    """Given that the device's result has these `groups` of the output's axes."""
    sizes = sizes_of(match.output)
    view = _grouped(output, sizes, groups)
    return replace(match, after=inverse(view, sizes), sizes=sizes_after(view, sizes))


def _dense(op: tf.Operation, x: tf.Tensor, kernel: tf.Tensor, how: Equation) -> Match:
    require(kernel.shape.is_fully_defined(), "its kernel's shape is not known")
    rows, columns = _only(how.left, how.output, ""), _only(how.output, how.right, "")
    summed = _only(how.left, how.right, "")
    kernel_view = _grouped(how.right, sizes_of(kernel), [summed, columns])
    channels = sizes_after(kernel_view, sizes_of(kernel))[1]
    linear = Linear(Convolution(), kernel, channels or 0, kernel_view=kernel_view)
    groups = list(rows) or [""]
    before = _grouped(how.left, sizes_of(x), [*groups, summed])
    match = Match("dense", (x,), (op,), linear, before=(before,))
    return _viewed(match, how.output, [*groups, columns])


def _of_activations(op: tf.Operation, how: Equation) -> Match:
    batch = list(_only(how.output, _only(how.left, how.right, ""), ""))
    require(len(batch) <= 3, "LiteRT multiplies matrices of up to rank 5")
    rows, columns = _only(how.left, how.output, how.right), _only(how.right, how.output, how.left)
    summed = _only(how.left, how.right, how.output)
    before = (
        _grouped(how.left, sizes_of(op.inputs[0]), [*batch, rows, summed]),
        _grouped(how.right, sizes_of(op.inputs[1]), [*batch, summed, columns]),
    )
    match = Match("matmul", tuple(op.inputs), (op,), before=before)
    return _viewed(match, how.output, [*batch, rows, columns])


def product(op: tf.Operation, flow: Dataflow) -> Match:
    require(all(t.shape.rank is not None for t in op.inputs), "the rank of an input is not known")
    how = _equation(op)
    for swapped, (x, kernel) in enumerate((op.inputs, op.inputs[::-1])):
        as_dense = Equation(how.right, how.left, how.output) if swapped else how
        if flow.is_parameter(kernel) and not set(how.left) & set(how.right) & set(how.output):
            return weighted(_dense(op, x, kernel, as_dense), flow)
    return _of_activations(op, how)


def tensordot(first: tf.Operation, flow: Dataflow) -> Match | None:
    """[Transpose >] Reshape > MatMul > Reshape, which is Keras's dense layer above rank 2."""
    x, ops = first.inputs[0], [first]
    if first.type == "Transpose":
        if not np.array_equal(constant(first.inputs[1]), range(x.shape.rank)):
            return None
        ops.append(flow.sole_consumer(first.outputs[0], "Reshape"))
    for expected in ("MatMul", "Reshape"):
        ops.append(ops[-1] and flow.sole_consumer(ops[-1].outputs[0], expected))
    if not ops[-1] or not ops[-2].name.endswith("/MatMul") or "Tensordot" not in ops[-2].name:
        return None
    kernel = ops[-2].inputs[1]
    known = flow.is_parameter(kernel) and kernel.shape.is_fully_defined()
    if not known or x.shape[-1] != kernel.shape[0]:
        return None
    if ops[-1].outputs[0].shape.as_list() != [*x.shape[:-1], kernel.shape[1]]:
        return None
    linear = Linear(Convolution(), kernel, kernel.shape[1])
    return weighted(Match("dense", (x,), tuple(ops), linear), flow)
