"""Converts the ops that stay float. This is the only use of TensorFlow's converter."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging
from ai_edge_litert import schema_py_generated as schema

from qat.errors import QatError
from qat.frontends.pieces import cut, ops_between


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


def convert(wrapped: Any, available: Sequence[tf.Tensor], needed: Sequence[tf.Tensor]) -> FloatPart:
    """Converts what it takes to compute the `needed` tensors from the `available` ones."""
    known = {tensor.name: tensor for tensor in available}
    fetches = {tensor.name: tensor for tensor in needed if tensor.name not in known}
    if not fetches:
        return FloatPart(None, {}, {})
    ops = ops_between(available, list(fetches.values()))
    read = frozenset(tensor.name for op in ops if op.type != "Shape" for tensor in op.inputs)
    feeds = {tensor.name: tensor for op in ops for tensor in op.inputs if tensor.name in known}
    concrete = cut(wrapped, list(feeds.values()), list(fetches.values()))
    try:
        with _quietly():
            content = tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert()
    except Exception as error:
        complaint = re.search(r"error: (?!loc\()(.*)", str(error))
        raise QatError(
            "LiteRT cannot run the part of the model that stays float: "
            f"{(complaint[1] if complaint else str(error))[:300]}. Replace that op or cut it off"
        ) from error
    model = schema.ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]
    ends = (
        zip(names, map(int, tensors), strict=True)
        for names, tensors in ((feeds, graph.inputs), (fetches, graph.outputs))
    )
    return FloatPart(model, *map(dict, ends), read)  # type: ignore[call-arg, arg-type]
