"""Turns a frozen eval graph back into the float graph and its plan, for export."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.frontends.graph import graph_defs
from qat.frontends.graph.graph_defs import node_name, tensor_name
from qat.frontends.graph.record import Record, plan_again, range_variable, records_in
from qat.frontends.program import DETECTION_OP, CustomOp, Program, Traced
from qat.ranges import Ranges

_VARIABLES = ("VariableV2", "VarHandleOp")


def _float_nodes(graph_def: Any, records: list[Record], exits: dict[str, str]) -> dict[str, Any]:
    """The graph's nodes by name, with the rewrite undone."""
    nodes = {node.name: node for node in graph_def.node}
    for record in records:
        replaced = set(record.replaced)
        for node in record.float_graph().node:
            if node.name in replaced or node.name not in nodes:
                nodes[node.name] = node
    graph_defs.rename_inputs(nodes.values(), exits)
    for node in nodes.values():  # LiteRT has no assertions.
        node.input[:] = [n for n in node.input if not (n.startswith("^") and "assert" in n.lower())]
    return nodes


def _ends(graph_def: Any) -> list[str]:
    read = {node_name(name) for node in graph_def.node for name in node.input}
    return [node.name for node in graph_def.node if node.name not in read and node.op != "NoOp"]


def _input_specs(
    graph_def: Any, names: Sequence[str] | None, ends: Iterable[str]
) -> list[tf.TensorSpec]:
    graph = graph_defs.imported(graph_def)
    names = names or [op.name for op in graph.get_operations() if op.type == "Placeholder"]
    present = {tensor.name for op in graph.get_operations() for tensor in op.outputs}
    for name in (*names, *ends):
        if tensor_name(name) not in present:
            raise QatError(f"{name!r} is no tensor that the outputs depend on")
    if not all(tensor_name(name).endswith(":0") for name in names):
        raise QatError("an input must be its node's first output; name a later node")
    tensors = [graph.get_tensor_by_name(tensor_name(name)) for name in names]
    return [tf.TensorSpec(tensor.shape, tensor.dtype, tensor.op.name) for tensor in tensors]


def _ranges(
    nodes: dict[str, Any], records: list[Record], input_range: Sequence[float] | None
) -> Ranges:
    states = {
        key: tf.make_ndarray(nodes[range_variable(key)].attr["value"].tensor)
        for record in records
        for key in record.ranges
    }
    if input_range:
        low, high = input_range
        if not (-1e30 < low < high < 1e30):
            raise QatError(f"the input range is {low} to {high}; give two numbers, the lower first")
        first = next(iter(records[0].entrances.values()))
        states[first] = np.array([min(low, 0), max(high, 0), 1, 0], np.float32)
    return Ranges({key: tf.Variable(state) for key, state in states.items()}, tf.Variable(0))


def program(
    path: str | os.PathLike[str],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    input_range: Sequence[float] | None = None,
) -> Program:
    graph_def = graph_defs.read_proto(path, tf.compat.v1.GraphDef())
    records = records_in(graph_def.node)
    if not records or any(record.training for record in records):
        raise QatError(
            f"{os.fspath(path)} is no quantized eval graph; call qat.create_eval_graph before "
            "freezing it, or run the exporting script under `qat run`"
        )
    if any(node.op in _VARIABLES for node in graph_def.node):
        raise QatError(f"{os.fspath(path)} still has variables; freeze it first")
    outputs = list(outputs or _ends(graph_def))
    exits = {new: old for record in records for new, old in record.exits.items()}
    nodes = _float_nodes(graph_def, records, exits)
    ranges = _ranges(nodes, records, input_range)
    ending = None
    if detection := next(
        (nodes[n] for n in outputs if n in nodes and nodes[n].op == DETECTION_OP), None
    ):
        if len(outputs) > 1:
            raise QatError(f"{DETECTION_OP} must be the only output; name it with --outputs")
        ending, outputs = CustomOp.detection(detection.attr), list(detection.input)
    ends = {
        name.removesuffix(":0"): exits.get(tensor_name(name), tensor_name(name)) for name in outputs
    }

    specs = _input_specs(graph_defs.extract(graph_def, nodes, ends.values()), inputs, ends.values())
    for spec in specs:
        attributes = {"dtype": {"type": spec.dtype.as_datatype_enum}}
        nodes[spec.name] = tf.compat.v1.NodeDef(name=spec.name, op="Placeholder", attr=attributes)
    float_graph = graph_defs.extract(graph_def, nodes, ends.values())

    unfed = [
        n.name
        for n in float_graph.node
        if n.op == "Placeholder" and n.name not in {s.name for s in specs}
    ]
    if unfed:
        raise QatError(f"the outputs also depend on {unfed[0]}; add it to the inputs")

    def trace(fed: Sequence[tf.Tensor]) -> Traced:
        input_map = {f"{spec.name}:0": tensor for spec, tensor in zip(specs, fed, strict=True)}
        results = tf.graph_util.import_graph_def(
            float_graph, input_map, list(ends.values()), name=""
        )
        plan = plan_again(records, input_map, results)
        return Traced(plan, dict(zip(ends, results, strict=True)), ending)

    return Program(specs, trace, ranges)
