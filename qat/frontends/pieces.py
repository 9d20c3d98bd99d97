"""Cuts a piece out of a traced function."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.rewriters.dataflow import reachable


def ops_between(feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor]) -> list[tf.Operation]:
    known = {tensor.name for tensor in feeds}

    def behind(op: tf.Operation) -> list[tf.Operation]:
        # A TF1 loop ties its constants to its frame with control edges. Others only check or order.
        controls = op.control_inputs if tf_private.in_control_flow(op) or not op.inputs else []
        return [tensor.op for tensor in op.inputs if tensor.name not in known] + controls

    return list(reachable((tensor.op for tensor in fetches if tensor.name not in known), behind))


def cut(
    wrapped: Any,
    feeds: Sequence[tf.Tensor],
    fetches: Any,
    edit: Callable[[Any], None] | None = None,
) -> Any:
    """A concrete function from `feeds` to the nest `fetches`. It has no other op."""
    flat, source = tf.nest.flatten(fetches), wrapped.graph
    captures = {inner.name: outer for outer, inner in source.captures}
    ops = ops_between([*feeds, *source.internal_captures], flat)
    present = {op.name for op in ops}
    used = {t.name: t for t in (*(t for op in ops for t in op.inputs), *flat)}
    outside = [tensor for name, tensor in used.items() if name in captures]
    given = {tensor.name: f"qat_feed_{index}" for index, tensor in enumerate([*feeds, *outside])}

    graph_def = tf.compat.v1.GraphDef(versions=source.graph_def_versions)
    for tensor, name in zip([*feeds, *outside], given.values(), strict=True):
        placeholder = graph_def.node.add(name=name, op="Placeholder")
        placeholder.attr["dtype"].type = tensor.dtype.as_datatype_enum
    for op in ops:
        node = graph_def.node.add()
        node.CopyFrom(op.node_def)
        node.device = ""
        node.attr.pop("_class", None)
        node.input[:] = [given.get(tensor.name, tensor.name) for tensor in op.inputs]
        node.input.extend(f"^{one.name}" for one in op.control_inputs if one.name in present)

    for index, tensor in enumerate(flat):  # Nodes of their own, so that an edit can move them.
        result = graph_def.node.add(name=f"qat_fetch_{index}", op="Identity")
        result.input.append(given.get(tensor.name, tensor.name))
        result.attr["T"].type = tensor.dtype.base_dtype.as_datatype_enum
    if edit:
        edit(graph_def)

    def body(*arguments: tf.Tensor) -> Any:
        graph = tf.compat.v1.get_default_graph()
        tf_private.share_functions(source, graph)
        for variable in tf_private.variables_read(source):
            graph.watch_variable(variable)
        values = [*arguments, *(graph.capture(captures[tensor.name]) for tensor in outside)]
        mapping = {f"{name}:0": value for name, value in zip(given.values(), values, strict=True)}
        wanted = [f"qat_fetch_{index}:0" for index in range(len(flat))]
        results = (
            tf.graph_util.import_graph_def(graph_def, mapping, wanted, name="piece") if flat else []
        )
        return tf.nest.pack_sequence_as(fetches, results)

    specs = [tf.TensorSpec(t.shape, t.dtype, f"feed_{index}") for index, t in enumerate(feeds)]
    return tf.function(body, autograph=False).get_concrete_function(*specs)
