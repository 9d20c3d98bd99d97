"""Makes the Plan for a graph. It changes nothing, so a refusal leaves the graph as it was."""

from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

from qat.config import Config
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.extent import before_kernels, left_float
from qat.rewriters.keys import assign_keys
from qat.rewriters.match import Match
from qat.rewriters.plan import Node, Plan, Quantizer, Row
from qat.rewriters.quantizers import assign_quantizers
from qat.rewriters.table import KINDS, find_matches


class Names(Protocol):
    """What a front end knows about its graph."""

    def weight_key(self, kernel: tf.Tensor) -> str:
        """A name for the variable behind a kernel, the same each time the model is built."""

    def path(self, op: tf.Operation) -> str:
        """The layer that made the op, as the user knows it."""


def _title(match: Match) -> str:
    title = " + ".join((match.kind, *match.fused)).replace("_", " ")
    return title + ("6" if match.bounds.high == 6 else "")


def _widths(node: Node, quantizer: Quantizer) -> str:
    if not KINDS[node.match.kind].weighted:
        return f"a{quantizer.bits}"
    granularity = "per-channel" if node.options.per_channel else "per-tensor"
    return f"w{node.options.weight_bits} a{quantizer.bits} {granularity}"


def make_plan(
    flow: Dataflow, config: Config, names: Names, known_paths: Mapping[str, str] | None = None
) -> Plan:
    """`known_paths`, from an earlier plan, keeps rules on their layers when those are renamed."""
    matches, refusals = find_matches(flow)
    keys = assign_keys(matches, flow, names.weight_key)
    paths = {m: (known_paths or {}).get(keys[m]) or names.path(m.ops[0]) for m in matches}
    options = {match: config.for_layer(paths[match]) for match in matches}
    reasons = {match: "skipped by a rule" for match in matches if options[match].skip}
    reasons |= left_float([match for match in matches if match not in reasons], flow)
    inner = before_kernels(matches)
    nodes = [
        Node(match, keys[match], paths[match], options[match], match.ops[-1] not in inner)
        for match in matches
        if match not in reasons
    ]
    entrances, quantizers = assign_quantizers(nodes)

    rows = {op: Row(names.path(op), op.type, False, why) for op, why in refusals.items()}
    rows |= {m.ops[-1]: Row(paths[m], _title(m), False, why) for m, why in reasons.items()}
    for node in nodes:
        widths = _widths(node, quantizers[node.match.output.name])
        rows[node.match.ops[-1]] = Row(node.path, _title(node.match), True, widths)
    return Plan(
        config,
        tuple(nodes),
        tuple(entrances),
        quantizers,
        {keys[match]: paths[match] for match in matches},
        tuple(rows[op] for op in flow.ops if op in rows and rows[op].op != "identity"),
    )
