"""Gives each quantized tensor its grid, under LiteRT's rules for sharing scales."""

from collections import Counter
from collections.abc import Sequence

from qat.rewriters.dataflow import Dataflow
from qat.rewriters.keys import input_key, numbered
from qat.rewriters.plan import Entrance, Node, Quantizer
from qat.rewriters.table import KINDS, Scale


def _entrances(nodes: Sequence[Node], flow: Dataflow) -> list[tuple[Entrance, int]]:
    """Each takes its key and its width from the first layer that computes with it."""
    readers: dict[str, tuple[str, int]] = {}
    for node in reversed(nodes):
        shares = KINDS[node.match.kind].scale is Scale.SHARED
        further = readers.get(node.match.output.name) if shares else None
        for index, tensor in enumerate(node.match.inputs):
            key = input_key(node.key, node.match, index)
            if further or not shares or tensor.name not in readers:
                readers[tensor.name] = further or (key, node.options.activation_bits)
    produced = {node.match.output.name for node in nodes}
    floats = {t.name: t for node in nodes for t in node.match.inputs if t.name not in produced}
    entrances = []
    weights: Counter[str] = Counter()
    for name, tensor in floats.items():
        key, bits = readers[name]
        if (weight := flow.weight_behind(tensor)) is not None:
            key = numbered(f"{key}.weight", "_", weights)
        entrances.append((Entrance(tensor, key, weight), bits))
    return entrances


def _fixed(grid: tuple[float, int] | None, bits: int) -> Quantizer:
    """At 16 bits, probabilities and tanh all lie on the symmetric grid from -1 to 1."""
    return Quantizer((), bits, (2.0**-15, 2**15)) if bits > 8 else Quantizer((), 8, grid)


def assign_quantizers(
    nodes: Sequence[Node], flow: Dataflow
) -> tuple[list[Entrance], dict[str, Quantizer]]:
    entrances = _entrances(nodes, flow)
    own = {entrance.tensor.name: Quantizer((entrance.key,), bits) for entrance, bits in entrances}
    groups = {name: [name] for name in own}  # Tensors that share a scale share one list.
    for node in nodes:
        kind, name = KINDS[node.match.kind], node.match.output.name
        groups[name] = [name]
        if kind.scale is Scale.OWN:
            own[name] = Quantizer((node.key,), node.options.activation_bits)
        elif kind.scale is Scale.FIXED:
            own[name] = _fixed(kind.fixed_grid, node.options.activation_bits)
        else:
            for tensor in node.match.inputs:
                smaller, larger = sorted((groups[name], groups[tensor.name]), key=len)
                if smaller is not larger:
                    larger += smaller
                    groups.update(dict.fromkeys(smaller, larger))

    quantizers: dict[str, Quantizer] = {}
    for name, group in groups.items():
        if name not in quantizers:
            members = [own[member] for member in group if member in own]
            keys = tuple(sorted({key for member in members for key in member.keys}))
            shared = Quantizer(keys, max(member.bits for member in members), members[0].fixed)
            quantizers.update(dict.fromkeys(group, shared))
    return [entrance for entrance, _ in entrances], quantizers
