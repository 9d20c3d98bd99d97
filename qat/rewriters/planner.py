"""Makes the Plan for a graph. It changes nothing, so a refusal leaves the graph as it was."""

from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

from qat.config import Config
from qat.kernels.interface import RELU, RELU6
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.extent import before_kernels, left_float
from qat.rewriters.keys import CONSTANT, START, assign_keys
from qat.rewriters.match import Match
from qat.rewriters.matching import find_matches
from qat.rewriters.parts import split
from qat.rewriters.plan import SKIPPED, Node, Plan, Quantizer, Row
from qat.rewriters.quantizers import assign_quantizers
from qat.rewriters.table import KINDS


class Names(Protocol):
    """What a front end knows about its graph."""

    def weight_key(self, kernel: tf.Tensor) -> str:
        """The name of a kernel's variable, the same each time the model is built; or CONSTANT."""

    def path(self, op: tf.Operation) -> str:
        """The layer that made the op, as the user knows it."""


def _title(match: Match) -> str:
    clamp = {RELU: "relu", RELU6: "relu6"}.get(match.bounds, "clamp")
    stages = dict.fromkeys(
        clamp if stage == "relu" else stage for stage in (match.kind, *match.fused)
    )
    if "batch_norm" in stages or "layer_norm" in stages:
        stages.pop("scale", None)
    return " + ".join(stages).replace("_", " ")


def _widths(node: Node, quantizer: Quantizer) -> str:
    if not KINDS[node.match.kind].weighted or node.match.kind == "embedding":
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
    start: str = START,
) -> Plan:
    """`known_paths`, from an earlier plan, keeps rules on their layers when those are renamed.
    An op without a kernel that is not among them has no range, and stays float.

    `start` begins the keys of ops that come before any kernel.
    """
    matches, refusals = find_matches(flow)
    if flow.open_ended:
        matches = _without_trailing_constants(matches, names)
    keys = assign_keys(matches, flow, names.weight_key, start)
    path_by_key = {keys[m]: names.path(m.ops[0]) for m in reversed(matches)} | dict(
        known_paths or {}
    )
    paths = {match: path_by_key[keys[match]] for match in matches}
    options = {match: config.for_layer(paths[match]) for match in matches}
    reasons = {match: SKIPPED for match in matches if options[match].skip}
    for match in matches if known_paths else ():
        if keys[match] not in (known_paths or ()) and not KINDS[match.kind].weighted:
            reasons.setdefault(
                match, "training and inference, or inputs of other sizes, differ here"
            )
    if config.is_wide:
        narrow = (m for m in matches if not KINDS[m.kind].int16 and m not in reasons)
        reasons |= dict.fromkeys(narrow, "LiteRT has no 16-bit form of it")
    inner = before_kernels(matches)
    reasons |= left_float([match for match in matches if match not in reasons], flow, inner)
    layers = [
        Node(match, keys[match], paths[match], options[match], match.ops[-1] not in inner)
        for match in matches
        if match not in reasons
    ]
    nodes = split(layers)
    entrances, quantizers = assign_quantizers(nodes, flow)

    rows, members = {}, {match.ops[-1]: match.ops for match in matches}
    for op, (title, why, ops) in refusals.items():
        path, members[op] = names.path(op), ops
        rows[op] = Row(path, title, False, SKIPPED if config.for_layer(path).skip else why)
    rows |= {m.ops[-1]: Row(paths[m], _title(m), False, why) for m, why in reasons.items()}
    if flow.open_ended:
        rows = {op: row for op, row in rows.items() if op in inner}
    for layer in layers:
        widths = _widths(layer, quantizers[layer.match.output.name])
        rows[layer.match.ops[-1]] = Row(layer.path, _title(layer.match), True, widths)
    shown = [op for op in flow.ops if op in rows and rows[op].op != "identity"]
    return Plan(
        config,
        tuple(layers),
        tuple(nodes),
        tuple(entrances),
        quantizers,
        {keys[match]: paths[match] for match in matches},
        tuple(rows[op] for op in shown),
        tuple(members[op] for op in shown),
    )
