"""Reading and cutting GraphDefs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from qat.errors import QatError, first_line

LARGEST_FILE = 2**31 - 1  # Protocol buffers' own limit.


def read_proto(path: str | os.PathLike[str], proto: Any) -> Any:
    """Fills `proto` from a binary file, or from a .pbtxt file."""
    name = os.fspath(path)
    try:
        if tf.io.gfile.stat(name).length > LARGEST_FILE:
            raise ValueError("it is above the limit of 2 GiB")
        with tf.io.gfile.GFile(name, "rb") as file:
            content = file.read()
        if name.lower().endswith(".pbtxt"):
            return text_format.Parse(content.decode("utf-8-sig"), proto)
        proto.ParseFromString(content)
        return proto
    except (tf.errors.OpError, message.Error, text_format.Error, ValueError, TypeError) as error:
        raise QatError(
            f"cannot read {name} as a {type(proto).__name__}: {first_line(error)}"
        ) from None


def node_name(tensor_name: str) -> str:
    return tensor_name.lstrip("^").partition(":")[0]


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def rename_inputs(nodes: Iterable[Any], new_names: Mapping[str, str]) -> None:
    """`new_names` maps tensor names, with their index."""
    for node in nodes:
        node.input[:] = [new_names.get(tensor_name(name), name) for name in node.input]


def extract(source: Any, nodes: Mapping[str, Any], outputs: Iterable[str]) -> Any:
    """A GraphDef of the `nodes` that `outputs` need, free of devices and colocations."""
    result = tf.compat.v1.GraphDef(versions=source.versions, library=source.library)
    needed, stack = set(), [node_name(name) for name in outputs]
    while stack:
        name = stack.pop()
        if name not in nodes:
            raise QatError(f"the graph has no node {name!r}")
        if name not in needed:
            needed.add(name)
            stack += map(node_name, nodes[name].input)
    result.node.extend(node for name, node in nodes.items() if name in needed)
    for node in result.node:
        node.device = ""
        node.attr.pop("_class", None)
    return result


def import_into_current(graph_def: Any, feeds: Mapping[str, tf.Tensor], wanted: list[str]) -> Any:
    try:
        return tf.graph_util.import_graph_def(graph_def, feeds, wanted or None, name="")
    except (ValueError, tf.errors.OpError) as error:
        raise QatError(f"TensorFlow cannot load the graph: {first_line(error)}") from None


def imported(graph_def: Any) -> tf.Graph:
    with tf.Graph().as_default() as graph:
        import_into_current(graph_def, {}, [])
    return graph
