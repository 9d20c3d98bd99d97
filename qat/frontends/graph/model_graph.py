"""A float model in a GraphDef, as a Program without ranges yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends.discovery import discover
from qat.frontends.graph import cleaning, ends, graph_defs
from qat.frontends.graph.checkpoints import open_checkpoint
from qat.frontends.graph.graph_defs import node_name, tensor_name
from qat.frontends.graph.network import GraphNames
from qat.frontends.program import DETECTION_OP, CustomOp, Program, Traced
from qat.ranges import new_ranges
from qat.rewriters.dataflow import Dataflow, inputs_first, needed_for, producers, skip_identities
from qat.rewriters.planner import make_plan

Shape = Sequence[int | None]


@dataclass(frozen=True)
class Ends:
    """What the user says about a model file. What is left empty is inferred."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    input_shapes: Sequence[Shape] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)  # For placeholders.

    def shapes_for(self, names: Sequence[str]) -> Sequence[Shape | None]:
        if self.input_shapes and len(self.input_shapes) != len(names):
            raise QatError(
                f"there are {len(self.input_shapes)} input shapes for the inputs {list(names)}"
            )
        return self.input_shapes or [None] * len(names)


class _Names(GraphNames):
    def weight_key(self, kernel: tf.Tensor) -> str:
        return skip_identities(kernel).op.name

    def path(self, op: tf.Operation) -> str:
        """Freezing a SavedModel puts its functions' names in front."""
        path = super().path(op)
        while path.startswith(("StatefulPartitionedCall/", "PartitionedCall/")):
            path = path.partition("/")[2]
        return path


def _freeze(nodes: cleaning.Nodes, needed: set[str], checkpoint: str | None) -> None:
    variables = [name for name in needed if nodes[name].op in cleaning.VARIABLES]
    if variables and checkpoint is None:
        raise QatError(
            f"the graph is not frozen: {min(variables)} is a variable. Give the checkpoint instead"
        )
    for one in (nodes[name] for name in sorted(needed)):
        sources = (nodes.get(node_name(source)) for source in one.input)
        if one.op not in ("Identity", "GatherV2") and any(
            s and s.op == "VarHandleOp" for s in sources
        ):
            raise QatError(
                f"{one.name} takes a variable into a branch or a loop; build the graph for "
                "inference, or export it as a SavedModel"
            )
    reader = open_checkpoint(checkpoint)[1] if checkpoint else None
    for name in variables:
        if not (reader and reader.has_tensor(name)):
            raise QatError(f"{checkpoint} has no tensor {name}; freeze the graph, and give that")
        nodes[name] = cleaning.constant_node(name, reader.get_tensor(name))


def _require_known_ops(graph_def: Any) -> None:
    functions = {function.signature.name for function in graph_def.library.function}
    for one in graph_def.node:
        if one.op not in functions and not tf_private.is_registered(one.op):
            raise QatError(
                f"TensorFlow does not know the op {one.op} (at {one.name}); leave it out with "
                f"--outputs or --inputs. Its inputs are {', '.join(one.input) or 'none'}"
            )


def _spec(graph_def: Any, nodes: cleaning.Nodes, name: str, shape: Shape | None) -> tf.TensorSpec:
    if not tensor_name(name).endswith(":0"):
        raise QatError("an input must be its node's first output; name a later node")
    ends.behind([name], nodes, [name])
    one = nodes[node_name(name)]
    try:
        tensor = graph_defs.imported(graph_defs.extract(graph_def, nodes, [name]))
        known = tf.TensorSpec.from_tensor(tensor.get_tensor_by_name(tensor_name(name)))
    except QatError:  # Cutting there may be the way around an op that does not load.
        known = tf.TensorSpec(None, one.attr["T"].type or tf.float32)
    if known.dtype in (tf.string, tf.bool) or (known.shape.rank == 0 and not shape):
        raise QatError(
            f"the input {one.name} is a {known.dtype.name} of shape {known.shape}, which data "
            f"cannot feed. Fix it, as in --constants {one.name}=0, or start later with --inputs"
        )
    if shape is None and known.shape.rank is None:
        raise QatError(
            f"the shape of {one.name} is not known; give it, as in --input_shapes 1,224,224,3"
        )
    return tf.TensorSpec(known.shape if shape is None else shape, known.dtype, one.name)


def program(
    graph_def: Any,
    given: Ends,
    config: Config,
    checkpoint: str | None = None,
    aliases: Mapping[str, str] | None = None,
    output_names: Sequence[str] = (),
) -> Program:
    """`aliases` are the names that a signature has for the inputs' tensors."""
    nodes, aliases = cleaning.cleaned(graph_def), aliases or {}
    defaults = {name for name in map(node_name, given.inputs) if name in nodes}
    kept_open = {name: nodes[name] for name in defaults}
    cleaning.with_constants(nodes, given.constants)
    nodes |= kept_open
    cleaning.without_dead_branches(nodes)
    outputs = list(given.outputs or ends.inferred_outputs(nodes, checkpoint is None))
    ending = None
    if [nodes[name].op for name in outputs if name in nodes] == [DETECTION_OP]:
        ending, outputs = CustomOp.detection(nodes[outputs[0]].attr), list(nodes[outputs[0]].input)
    inputs = list(given.inputs or ends.inferred_inputs(nodes, outputs))
    needed = ends.behind(outputs, nodes, inputs)
    _freeze(nodes, needed, checkpoint)
    specs = [
        _spec(graph_def, nodes, *pair)
        for pair in zip(inputs, given.shapes_for(inputs), strict=True)
    ]
    for spec in specs:
        if spec.name not in needed:
            raise QatError(f"the outputs do not depend on {spec.name}; leave it out of --inputs")
        nodes[spec.name] = cleaning.node(
            spec.name, "Placeholder", dtype=spec.dtype.as_datatype_enum
        )
    for name in sorted(needed - {spec.name for spec in specs}):
        if nodes[name].op == "Placeholder":
            raise QatError(f"the outputs also depend on {name}; add it to --inputs or --constants")
    float_graph = graph_defs.extract(graph_def, nodes, outputs)
    _require_known_ops(float_graph)

    def trace(fed: Sequence[tf.Tensor]) -> Traced:
        feeds = {f"{spec.name}:0": tensor for spec, tensor in zip(specs, fed, strict=True)}
        results = graph_defs.import_into_current(
            float_graph, feeds, list(map(tensor_name, outputs))
        )
        ops = inputs_first(needed_for(results, results[0].graph.get_operations()), producers)
        plan = make_plan(Dataflow(ops, fed, results), config, _Names())
        names = output_names or [name.removesuffix(":0") for name in outputs]
        return Traced(plan, dict(zip(names, results, strict=True)), ending)

    named = [tf.TensorSpec(s.shape, s.dtype, aliases.get(f"{s.name}:0", s.name)) for s in specs]
    found = discover(config, [(lambda fed, **_: trace(fed).plan, named)], trains=False)
    return Program(named, trace, new_ranges(found.range_keys))
