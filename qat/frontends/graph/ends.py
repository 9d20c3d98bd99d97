"""Finds a GraphDef's inputs and outputs, or lists the candidates."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from qat.errors import QatError
from qat.frontends.graph.cleaning import Nodes, data_inputs
from qat.frontends.graph.graph_defs import node_name
from qat.rewriters.dataflow import KERNEL_OPS, SHAPE_OPS, reachable

_TRAINING_NAME = re.compile(r"(^|/)gradients(_\d+)?/")
_NOT_INFERENCE = re.compile(r"Assign|(Resource)?(Sparse)?Apply|Save|Restore|NoOp$|Assert|.*Summary")
_NOT_RESULTS = frozenset({*SHAPE_OPS, "Switch", "Exit", "Merge", "NextIteration"})
_LAYER_ENDS = frozenset({"BiasAdd", "Softmax", "Sigmoid", "ArgMax", *KERNEL_OPS})
_LISTED = 8


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")


def behind(names: Iterable[str], nodes: Nodes, stops: Iterable[str] = ()) -> set[str]:
    ends = set(map(node_name, stops))

    def sources(name: str) -> list[str]:
        if name not in nodes:
            raise QatError(f"the graph has no node {name!r}; {_similar(name, nodes)}")
        return [] if name in ends else [node_name(source) for source in nodes[name].input]

    return set(reachable(map(node_name, names), sources))


def _similar(name: str, nodes: Nodes) -> str:

    close = difflib.get_close_matches(name, nodes, 3)
    return f"similar names are {_listed(close)}" if close else "it may be cut short"


def inferred_outputs(nodes: Nodes, all_are_wanted: bool) -> list[str]:
    """The results that nothing reads. A frozen graph has only those that its maker asked for."""
    kept = {
        name: one
        for name, one in nodes.items()
        if not (_TRAINING_NAME.search(name) or _NOT_INFERENCE.match(one.op))
    }
    readers = defaultdict(list)
    for name, one in kept.items():
        for source in data_inputs(one):
            readers[node_name(source)].append(name)
    kernels = [name for name, one in kept.items() if one.op in KERNEL_OPS]
    features = set(reachable(kernels, readers.__getitem__))
    read = {node_name(source) for one in kept.values() for source in data_inputs(one)}
    leaves = [n for n in kept if n in features and n not in read]
    leaves = [name for name in leaves if all_are_wanted or kept[name].op not in _NOT_RESULTS]
    trains = any(map(_TRAINING_NAME.search, nodes))
    if leaves and not trains and (all_are_wanted or len(leaves) == 1):
        return leaves
    if not kernels:
        raise QatError("there is nothing to quantize: the graph has no convolution or dense layer")
    inner = behind((source for name in kernels for source in data_inputs(kept[name])), nodes)
    last = [n for n in kept if n in features and n not in inner and kept[n].op in _LAYER_ENDS]
    candidates = dict.fromkeys([*([] if trains else leaves), *reversed(last)])
    raise QatError(f"the outputs are ambiguous; give --outputs. Candidates: {_listed(candidates)}")


def first_layer_inputs(nodes: Nodes, outputs: Sequence[str]) -> str:
    needed = behind(outputs, nodes)
    kernels = [one for name, one in nodes.items() if name in needed and one.op in KERNEL_OPS]
    for one in kernels:
        earlier = behind(one.input[:1], nodes)
        if not any(other.name in earlier for other in kernels):
            return one.input[0]
    return "none"


def inferred_inputs(nodes: Nodes, outputs: Sequence[str]) -> list[str]:
    needed = behind(outputs, nodes)
    found = [name for name, one in nodes.items() if name in needed and one.op == "Placeholder"]
    if not found:
        raise QatError(
            "the outputs depend on no placeholder; give --inputs. Candidates: "
            + first_layer_inputs(nodes, outputs)
        )
    return found
