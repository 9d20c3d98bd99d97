"""Makes the Plan for a graph. It changes nothing, so a refusal leaves the graph as it was."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import tensorflow as tf

from qat.config import Config
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.extent import before_kernels, left_float
from qat.rewriters.keys import CONSTANT, assign_keys
from qat.rewriters.match import Match
from qat.rewriters.plan import Node, Plan, Quantizer, Row
from qat.rewriters.quantizers import assign_quantizers
from qat.rewriters.table import KINDS, find_matches


class Names(Protocol):
    """What a front end knows about its graph."""

    def weight_key(self, kernel: tf.Tensor) -> str:
        """The name of a kernel's variable, the same each time the model is built; or CONSTANT."""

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


def _without_trailing_constants(matches: list[Match], names: Names) -> list[Match]:
    """A product with a constant after the last trained layer belongs to a loss, not the network."""
    weighted = [match for match in matches if KINDS[match.kind].weighted]
    constant = {m for m in weighted if names.weight_key(m.detail.kernel) == CONSTANT}
    inner = before_kernels([match for match in weighted if match not in constant])
    return [match for match in matches if match not in constant or match.ops[-1] in inner]


def make_plan(
    flow: Dataflow,
    config: Config,
    names: Names,
    known_paths: Mapping[str, str] | None = None,
    whole_graph: bool = False,
) -> Plan:
    """`known_paths`, from an earlier plan, keeps rules on their layers when those are renamed.

    A `whole_graph` holds more than one call of a model: clones, losses and postprocessing.
    """
    matches, refusals = find_matches(flow)
    if whole_graph:
        matches = _without_trailing_constants(matches, names)
    keys = assign_keys(matches, flow, names.weight_key, whole_graph)
    path_by_key = {keys[m]: names.path(m.ops[0]) for m in reversed(matches)} | dict(
        known_paths or {}
    )
    paths = {match: path_by_key[keys[match]] for match in matches}
    options = {match: config.for_layer(paths[match]) for match in matches}
    for match in matches:
        if match.kind == "batch_norm":  # Its kernel of ones then loses nothing.
            options[match] = replace(options[match], weight_bits=8, per_channel=True)
    reasons = {match: "skipped by a rule" for match in matches if options[match].skip}
    reasons |= left_float([match for match in matches if match not in reasons], flow, whole_graph)
    inner = before_kernels(matches)
    nodes = [
        Node(match, keys[match], paths[match], options[match], match.ops[-1] not in inner)
        for match in matches
        if match not in reasons
    ]
    entrances, quantizers = assign_quantizers(nodes)

    rows = {op: Row(names.path(op), op.type, False, why) for op, why in refusals.items()}
    rows |= {m.ops[-1]: Row(paths[m], _title(m), False, why) for m, why in reasons.items()}
    if whole_graph:
        rows = {op: row for op, row in rows.items() if op in inner}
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
