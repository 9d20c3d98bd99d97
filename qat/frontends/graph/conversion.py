"""Converts a contrib checkpoint into one of ours, which a stock Saver restores."""

import os
import re
from typing import Any

import tensorflow as tf

from qat.config import Config
from qat.errors import QatError
from qat.frontends.graph import contrib, graph_defs
from qat.frontends.graph.checkpoints import kind_of, open_checkpoint, state_values
from qat.frontends.graph.graph_defs import node_name
from qat.frontends.graph.record import range_variable, record_of
from qat.frontends.graph.rewriting import plan_graph
from qat.ranges import UNROUNDED

_QUANTIZED = re.compile(r"(.*_quant(?:_\d+)?)/(FakeQuantWithMinMaxVars|delayed_quant/Merge)")
_KERNEL_OPS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")


def _float_network(graph_def: Any) -> Any:
    """contrib's training graph, less its quantizers and folded convolutions, and all after them."""
    nodes = {node.name: node for node in graph_def.node}
    readers: dict[str, list[Any]] = {name: [] for name in nodes}
    for node in graph_def.node:
        for name in node.input:
            readers[node_name(name)].append(node)

    originals, ends = {}, []
    for name, node in nodes.items():
        if quantized := _QUANTIZED.fullmatch(name):
            originals[f"{name}:0"] = nodes[f"{quantized[1]}/FakeQuantWithMinMaxVars"].input[0]
            ends.append(name)
        elif name.endswith("_Fold") and node.op in _KERNEL_OPS:
            after = nodes[name.removesuffix("_Fold")]
            while not after.op.startswith("FusedBatchNorm"):
                after = next(r for r in readers[after.name] if "gradients" not in r.name)
            originals[f"{name.rpartition('/')[0]}/add_fold:0"] = after.name
    for name, original in originals.items():
        originals[name] = originals.get(graph_defs.tensor_name(original), original)
    graph_defs.rename_inputs(nodes.values(), originals)
    # Batch norm's updates tell where its moving statistics are.
    updates = [name for name in nodes if re.search(r"/AssignMovingAvg(_1)?$", name)]
    wanted = [originals[f"{name}:0"] for name in ends] + updates
    wanted = [name for name in wanted if not re.search(r"_quant(_\d+)?/|mul_fold", name)]
    return graph_defs.extract(graph_def, nodes, wanted)


def _write(prefix: str, values: dict[str, Any]) -> None:
    """TensorFlow writes to temporary files and renames them."""
    tensors = [tf.convert_to_tensor(value) for value in values.values()]
    try:
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=tensors,
        )
    except tf.errors.OpError as error:
        raise QatError(f"cannot write {prefix}: {error.message}") from None


def convert(source: str | os.PathLike[str], target: str | os.PathLike[str], config: Config) -> int:
    """Returns how many tensors contrib had no range for."""
    prefix, reader = open_checkpoint(source)
    target = os.fspath(target)
    if (kind := kind_of(reader)) != "contrib":
        raise QatError(f"{prefix} is a {kind} checkpoint, which qat.restore takes as it is")
    if tf.io.gfile.exists(f"{target}.index") or tf.io.gfile.isdir(target):
        raise QatError(f"{target} exists; name a new checkpoint, such as converted/model.ckpt")
    if not tf.io.gfile.exists(f"{prefix}.meta"):
        raise QatError(
            f"{prefix}.meta is missing, and the ranges' new names depend on the graph; "
            "qat.restore and `qat run` take the checkpoint without converting it"
        )
    meta = graph_defs.read_proto(f"{prefix}.meta", tf.compat.v1.MetaGraphDef())
    try:
        network = _float_network(meta.graph_def)
    except (KeyError, StopIteration):
        raise QatError(
            f"{prefix}.meta folds batch norm in an unknown way; qat.restore and `qat run` take "
            "the checkpoint without converting it"
        ) from None
    record = record_of(plan_graph(graph_defs.imported(network), config), True, "qat")
    state = state_values(record, reader)
    names = sorted(reader.get_variable_to_shape_map())
    kept = {
        name: reader.get_tensor(name) for name in names if not contrib.is_contrib_variable(name)
    }
    _write(target, kept | state)
    return sum(state[range_variable(key)][2] == UNROUNDED for key in record.ranges)
