"""Brings a GraphDef from any tool and age into a form that imports, and that patterns can read."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.frontends.graph.graph_defs import node_name

Nodes = dict[str, Any]  # NodeDefs by name.
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_PASS_THROUGH = ("CheckNumerics", "CheckNumericsV2", "Print", "ReadVariableOp", "Snapshot")


def node(name: str, op: str, *inputs: str, **types: int) -> Any:
    attributes = {key: {"type": value} for key, value in types.items()}
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs, attr=attributes)


def constant_node(name: str, value: np.ndarray) -> Any:
    result = node(name, "Const", dtype=tf.as_dtype(value.dtype).as_datatype_enum)
    result.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    return result


def data_inputs(one: Any) -> list[str]:
    return [name for name in one.input if not name.startswith("^")]


def _old_batch_norm(old: Any) -> Iterator[Any]:
    x, mean, variance, beta, gamma = data_inputs(old)
    name, dtype = old.name, old.attr["T"].type
    yield constant_node(f"{name}/epsilon", np.array(old.attr["variance_epsilon"].f, np.float32))
    yield node(f"{name}/padded", "AddV2", variance, f"{name}/epsilon", T=dtype)
    yield node(factor := f"{name}/inverse", "Rsqrt", f"{name}/padded", T=dtype)
    if old.attr["scale_after_normalization"].b:
        yield node(factor := f"{name}/factor", "Mul", f"{name}/inverse", gamma, T=dtype)
    yield node(f"{name}/centered", "Sub", x, mean, T=dtype)
    yield node(f"{name}/scaled", "Mul", f"{name}/centered", factor, T=dtype)
    yield node(name, "AddV2", f"{name}/scaled", beta, T=dtype)


def _modern(old: Any) -> list[Any]:
    inputs, int32 = data_inputs(old), tf.int32.as_datatype_enum
    if old.op == "BatchNormWithGlobalNormalization":
        return list(_old_batch_norm(old))
    if old.op in _PASS_THROUGH:
        dtype = old.attr["dtype" if "dtype" in old.attr else "T"].type
        return [node(old.name, "Identity", inputs[0], T=dtype)]
    if old.op == "ResourceGather":
        types = {"Tparams": old.attr["dtype"].type, "Tindices": old.attr["Tindices"].type}
        axis = constant_node(f"{old.name}/axis", np.zeros([], np.int32))
        return [axis, node(old.name, "GatherV2", *inputs, axis.name, Taxis=int32, **types)]
    if old.op == "Concat":
        old.op, old.input[:] = "ConcatV2", [*inputs[1:], inputs[0]]
    elif old.op == "Div" and tf.as_dtype(old.attr["T"].type).is_floating:
        old.op = "RealDiv"
    elif old.op == "BiasAddV1":
        old.op = "BiasAdd"
    return [old]


def _is_pivot(name: str, nodes: Nodes) -> bool:
    """Whether a control edge from this node is what puts an op into a branch or a loop."""
    source = nodes.get(name)
    if source and source.op == "Identity":
        source = nodes.get(node_name(source.input[0]))
    return bool(source and source.op in ("Switch", "Merge"))


def _rename_functions(graph_def: Any) -> None:
    """TensorFlow has one namespace of functions for the whole process."""
    functions, suffix = graph_def.library.function, secrets.token_hex(4)
    names = {one.signature.name: f"{one.signature.name}_{suffix}" for one in functions}
    del graph_def.library.gradient[:]
    for function in functions:
        function.signature.name = names[function.signature.name]
    for one in (*graph_def.node, *(one for function in functions for one in function.node_def)):
        one.op = names.get(one.op, one.op)
        for value in one.attr.values():
            for reference in (value.func, *value.list.func):
                if reference.name in names:
                    reference.name = names[reference.name]


def cleaned(graph_def: Any) -> Nodes:
    """Other control edges only check or order things, which inference does not need."""
    nodes: Nodes = {}
    _rename_functions(graph_def)
    for one in graph_def.node:
        if nodes.setdefault(one.name, one) is not one and nodes[one.name] != one:
            raise QatError(f"the graph has two different nodes named {one.name!r}; rename one")
    for one in nodes.values():
        one.input[:] = [n for n in one.input if n[:1] != "^" or _is_pivot(n[1:], nodes)]
        one.attr.pop("_output_shapes", None)
    return {new.name: new for one in nodes.values() for new in _modern(one)}


def with_constants(nodes: Nodes, values: Mapping[str, Any]) -> None:
    """Fixes placeholders, and gives the others that have a default their default."""
    for name, value in values.items():
        if name not in nodes or not nodes[name].op.startswith("Placeholder"):
            raise QatError(f"the graph has no placeholder {name!r} to fix")
        dtype = tf.as_dtype(nodes[name].attr["dtype"].type)
        nodes[name] = constant_node(name, np.array(value, dtype.as_numpy_dtype))
    for name, one in nodes.items():
        if one.op == "PlaceholderWithDefault":
            nodes[name] = node(name, "Identity", one.input[0], T=one.attr["dtype"].type)


def _truth(name: str, nodes: Nodes) -> bool | None:
    one = nodes.get(node_name(name))
    while one and one.op in ("Identity", "Squeeze"):
        one = nodes.get(node_name(one.input[0]))
    return bool(tf.make_ndarray(one.attr["value"].tensor)) if one and one.op == "Const" else None


def without_dead_branches(nodes: Nodes) -> None:
    """Resolves each TF1 cond on a constant, such as a fixed `is_training`."""
    switches = {n: _truth(one.input[1], nodes) for n, one in nodes.items() if one.op == "Switch"}
    switches = {name: truth for name, truth in switches.items() if truth is not None}
    dead: set[str] = set()

    def is_dead(name: str) -> bool:
        source = node_name(name)
        return source in dead or switches.get(source, name.endswith(":1")) != name.endswith(":1")

    while switches and (
        more := {
            name
            for name, one in nodes.items()
            if name not in dead and (all if one.op == "Merge" else any)(map(is_dead, one.input))
        }
    ):
        dead |= more
    for name, one in list(nodes.items()):
        live = [source for source in one.input if not is_dead(source)]
        if name in dead:
            del nodes[name]
        elif name in switches or (one.op == "Merge" and len(live) < len(one.input)):
            nodes[name] = node(name, "Identity", live[0], T=one.attr["T"].type)
    for one in nodes.values() if switches else ():
        kept = [n for n in one.input if n[:1] != "^" or _is_pivot(n[1:], nodes)]
        one.input[:] = [node_name(n) if node_name(n) in switches else n for n in kept]
