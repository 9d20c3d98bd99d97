"""Converts the ops that stay float. This is the only use of TensorFlow's converter."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError, first_line
from qat.frontends.pieces import cut, ops_between
from qat.frontends.program import Traced
from qat.litert.suppression import cut_off_padding
from qat.rewriters.plan import Plan

_NOT_IN_LITERT = (
    "TensorArray",
    "Decode",
    "PyFunc",
    "EagerPyFunc",
    "CombinedNonMax",
    "ParseExample",
)
_PARTS = ("slice", "split", "identity", "scale")


class FloatPart(NamedTuple):
    """All float ops as one graph, cut off from the integer ops on both sides."""

    model: schema.ModelT | None
    inputs: dict[str, int]  # The model's tensor for each TensorFlow tensor's name.
    outputs: dict[str, int]
    read: frozenset[str] = frozenset()  # The inputs of which it needs more than the shape.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter warns about how we call it, which is nothing that a user can act on."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _where_to_cut(plan: Plan, outputs: Sequence[tf.Tensor]) -> str:
    rounded = {layer.match.output.name: layer.match.output for layer in plan.layers}
    tail = ops_between(list(rounded.values()), outputs)
    read = [tensor for op in tail if op.type != "Shape" for tensor in op.inputs]
    last = [tensor for tensor in (*read, *outputs) if tensor.name in rounded]
    # These already belong to the tail, and the tensor before them is the one that users know.
    sources = {
        n.match.output.name: n.match.inputs[0] for n in plan.layers if n.match.kind in _PARTS
    }
    for index in range(len(last)):
        while last[index].name in sources and sources[last[index].name].name in rounded:
            last[index] = sources[last[index].name]
    names = sorted({tensor.name.removesuffix(":0") for tensor in last})
    return (
        f"Cut it off with --outputs {shlex.quote(','.join(names))}, and run the rest in your own "
        "code"
    )


def obstacle(traced: Traced) -> str | None:
    """What is known, without trying, to keep a model from running in LiteRT."""
    outputs = list(traced.outputs.values())
    for op in ops_between([], outputs):
        if op.type.startswith(_NOT_IN_LITERT):
            kernels = (layer.match.output for layer in traced.plan.layers if not layer.final)
            if op in ops_between([], list(kernels)):
                first = traced.plan.entrances[0].tensor.op.name
                return (
                    f"LiteRT has no {op.type} (at {op.name}). Start later, as with --inputs {first}"
                )
            return f"LiteRT has no {op.type} (at {op.name}). {_where_to_cut(traced.plan, outputs)}"
    return None


def converted(function: Any, cure: str) -> bytes:
    try:
        with _quietly():
            return tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    except Exception as error:
        complaint = re.search(r"error: (?!loc\()(.*)", str(error))
        raise QatError(
            "LiteRT cannot run the part of the model that stays float: "
            f"{complaint[1][:240] if complaint else first_line(error)}. {cure}"
        ) from error


def convert(
    wrapped: Any, traced: Traced, inputs: Sequence[tf.Tensor], needed: Sequence[tf.Tensor]
) -> FloatPart:
    """Converts what it takes to compute the `needed` tensors from inputs and quantized layers."""
    available = [*inputs, *(layer.match.output for layer in traced.plan.layers)]
    known = {tensor.name for tensor in available}
    fetches = {tensor.name: tensor for tensor in needed if tensor.name not in known}
    if not fetches:
        return FloatPart(None, {}, {})
    ops = ops_between(available, list(fetches.values()))
    read = frozenset(tensor.name for op in ops if op.type != "Shape" for tensor in op.inputs)
    feeds = {tensor.name: tensor for op in ops for tensor in op.inputs if tensor.name in known}
    cure = "Replace that op"
    if any(tensor.name in fetches for tensor in traced.outputs.values()):
        cure += (
            ", if it is inside the network. "
            f"{_where_to_cut(traced.plan, [*traced.outputs.values()])}"
        )
    function = cut(wrapped, list(feeds.values()), list(fetches.values()), cut_off_padding)
    model = schema.ModelT.InitFromPackedBuf(converted(function, cure))
    graph = model.subgraphs[0]
    entering, leaving = (
        dict(zip(names, map(int, tensors), strict=True))
        for names, tensors in ((feeds, graph.inputs), (fetches, graph.outputs))
    )
    return FloatPart(model, entering, leaving, read)
