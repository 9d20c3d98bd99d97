"""The part of contrib.quantize's graph_matcher that the detection exporter uses."""

import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf


class OpTypePattern:
    """`op_type` is "*", or types joined by "|". A string among `inputs` is such a pattern too."""

    def __init__(
        self,
        op_type: str,
        name: str | None = None,
        inputs: Sequence["OpTypePattern | str"] = (),
        ordered_inputs: bool = True,
    ) -> None:
        self.name, self._types, self._ordered = name, op_type.split("|"), ordered_inputs
        self._inputs = [OpTypePattern(p) if isinstance(p, str) else p for p in inputs or ()]

    def match(self, op: tf.Operation) -> "dict[OpTypePattern, tf.Operation] | None":
        if self._types != ["*"] and op.type not in self._types:
            return None
        if not self._inputs:
            return {self: op}
        if len(op.inputs) != len(self._inputs):
            return None
        for order in [self._inputs] if self._ordered else itertools.permutations(self._inputs):
            found = [p.match(tensor.op) for p, tensor in zip(order, op.inputs, strict=True)]
            if all(found):
                return {self: op} | {p: o for part in found for p, o in (part or {}).items()}
        return None


class MatchResult:
    def __init__(self, ops: dict[OpTypePattern, tf.Operation]) -> None:
        self._ops = ops

    def get_op(self, pattern: OpTypePattern | str) -> tf.Operation:
        return next((op for p, op in self._ops.items() if pattern in (p, p.name)), None)


class GraphMatcher:
    def __init__(self, pattern: OpTypePattern) -> None:
        self._pattern = pattern

    def match_graph(self, graph: tf.Graph) -> Iterator[MatchResult]:
        for op in graph.get_operations():
            if found := self._pattern.match(op):
                yield MatchResult(found)
