"""The Plan as a constant in the rewritten graph, which restoring and exporting read.

It survives freezing. For export, an eval graph's record also holds the float ops that the rewrite
changed or cut off. docs/formats.md lists the fields.
"""

import base64
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from qat.config import Config, LayerOptions
from qat.errors import QatError
from qat.formats import FORMAT_VERSION, require_readable
from qat.frontends.graph.contrib import range_scopes
from qat.rewriters.dataflow import VARIABLE_OPS, Dataflow, needed_for, reachable
from qat.rewriters.matching import find_matches
from qat.rewriters.parts import split
from qat.rewriters.plan import Entrance, Node, Plan, Quantizer

NAME = "plan"
_PREFIX = b'{"qat_format_version"'


def range_variable(key: str) -> str:
    return f"{key}/qat_range"


@dataclasses.dataclass
class Record:
    training: bool
    options: dict[str, Any]
    state_scope: str  # Of the step counter and the widths.
    ranges: dict[str, list[str]]  # For each key, where contrib may have kept that range.
    nodes: dict[str, Any]  # By the name of the output: key, path and options.
    entrances: dict[str, str]  # By the tensor's name, as are the next three.
    weights: dict[str, str]
    quantizers: dict[str, Any]
    exits: dict[str, str]  # The float tensor that each stands in for.
    replaced: list[str]
    float_ops: str

    @property
    def config(self) -> Config:
        return Config.from_dict(self.options)

    @property
    def step_variable(self) -> str:
        return f"{self.state_scope}/step"

    @property
    def widths_variable(self) -> str:
        return f"{self.state_scope}/widths"

    @property
    def variables(self) -> list[str]:
        return [*map(range_variable, self.ranges), self.step_variable, self.widths_variable]

    def encode(self) -> bytes:
        return json.dumps({"qat_format_version": FORMAT_VERSION, **vars(self)}).encode()

    def float_graph(self) -> Any:
        return tf.compat.v1.GraphDef.FromString(base64.b64decode(self.float_ops))


def _float_ops(plan: Plan) -> str:
    known = {entrance.tensor.name for entrance in plan.entrances if entrance.weight is None}

    def behind(op: tf.Operation) -> list[tf.Operation]:
        return [t.op for t in op.inputs if t.name not in known and t.op.type not in VARIABLE_OPS]

    ops = reachable((node.match.ops[-1] for node in plan.nodes), behind)
    graph = tf.compat.v1.GraphDef(node=[op.node_def for op in ops])
    return base64.b64encode(graph.SerializeToString(deterministic=True)).decode()


def record_of(plan: Plan, training: bool, state_scope: str) -> Record:
    """Call it before the rewrite, and fill in `exits` afterwards."""
    return Record(
        training,
        plan.config.to_dict(),
        state_scope,
        range_scopes(plan),
        {n.match.output.name: [n.key, n.path, vars(n.options)] for n in plan.layers},
        {tensor.name: key for tensor, key, weight in plan.entrances if weight is None},
        {tensor.name: key for tensor, key, weight in plan.entrances if weight is not None},
        {name: dataclasses.astuple(quantizer) for name, quantizer in plan.quantizers.items()},
        {},
        [op.name for node in plan.layers for op in node.match.ops],
        "" if training else _float_ops(plan),
    )


def records_in(nodes: Iterable[Any]) -> list[Record]:
    """Takes NodeDefs or Operations."""
    records = []
    for node in nodes:
        if node.name.endswith(f"/{NAME}"):
            strings = getattr(node, "node_def", node).attr["value"].tensor.string_val
            if strings and strings[0].startswith(_PREFIX):
                try:
                    fields = json.loads(strings[0])
                except ValueError:
                    raise QatError(
                        f"{node.name} in the graph is damaged; freeze it again"
                    ) from None
                require_readable(fields.pop("qat_format_version"))
                records.append(Record(**fields))
    return records


def plan_again(records: list[Record], fed: dict[str, tf.Tensor], outputs: list[tf.Tensor]) -> Plan:
    """The recorded plan, on a float copy of the graph. `fed` stands in for the tensors it names."""
    ops = needed_for(outputs, outputs[0].graph.get_operations())
    present = {tensor.name: tensor for op in ops for tensor in op.outputs} | fed
    layers, entrances, quantizers = [], [], {}
    for record in records:
        ends = [present[name] for name in record.nodes if name in present and name not in fed]
        keys = {name: node[0] for name, node in record.nodes.items() if name in fed}
        keys |= {name: key for name, key in record.entrances.items() if name in present}
        starts = [Entrance(present[name], key) for name, key in keys.items()]
        flow = Dataflow(ops, [start.tensor for start in starts], ends)
        matches, _ = find_matches(flow)
        found = {match.output.name: match for match in matches}
        for tensor in ends:
            key, path, options = record.nodes[tensor.name]
            if tensor.name not in found:
                raise QatError(f"the graph is cut or edited inside the quantized layer {path}")
            layers.append(Node(found[tensor.name], key, path, LayerOptions(**options), final=False))
        weights = (pair for pair in record.weights.items() if pair[0] in present)
        entrances += [
            *starts,
            *(
                Entrance(present[name], key, flow.weight_behind(present[name]))
                for name, key in weights
            ),
        ]
        for name, (members, bits, fixed) in record.quantizers.items():
            if name.partition("#")[0] in present:  # A layer's inner tensors bear its output's name.
                quantizer = Quantizer(tuple(members), bits, fixed and tuple(fixed))
                quantizers[present[name].name if name in present else name] = quantizer
    if not layers:
        raise QatError("no quantized layer lies between these inputs and outputs")
    config = records[0].config.with_options(delay=0)
    return Plan(config, tuple(layers), tuple(split(layers)), tuple(entrances), quantizers, {}, ())
