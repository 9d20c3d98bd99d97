"""Recognises elementwise arithmetic by what it computes, however it is spelled.

The ops that follow a tensor are run in NumPy on probe values. The last axis of the probe stands for
the axes of any mean, and each weight is one arbitrary number.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, constant, producers, reachable
from qat.rewriters.views import sizes_of

PROBE = np.linspace(-7.3, 8.1, 41) * np.array([[1e-3], [1], [1e4]])
_LONGEST = 32  # Ops.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Pow": np.power,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "ClipByValue": np.clip,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Erfc": np.vectorize(math.erfc),
}
_UNCHANGED = frozenset({"Identity", "IdentityN"})
_ON_STATISTICS = frozenset({"Squeeze", "ExpandDims", "Reshape", "StopGradient"})
OP_TYPES = frozenset({*_FORMULAS, *_UNCHANGED, "LeakyRelu", "Mean"})


def has_own_gradient(ops: Iterable[tf.Operation]) -> bool:
    """As under tf.custom_gradient, which a rebuilt op would lose."""
    return any("_gradient_op_type" in op.node_def.attr for op in ops if op.type == "IdentityN")


def same(a: np.ndarray, b: np.ndarray) -> bool:
    """Loose enough for a sixth that is written as 0.16667."""
    return a.shape == b.shape and bool((abs(a - b) <= 1e-4 * abs(b) + 1e-6).all())


class Expressions:
    """The ops that are computed from `x` alone, in order, with their values on the probe."""

    def __init__(self, x: tf.Tensor, flow: Dataflow) -> None:
        self.x, self._flow = x, flow
        self.values: dict[tf.Operation, np.ndarray] = {}
        self.axes: tuple[int, ...] = ()  # Of the means.
        self.weights: dict[str, tuple[tf.Tensor, float]] = {}
        self.numbers: list[float] = []
        waiting = [(flow.position(op), op) for op in flow.consumers(x)]
        heapq.heapify(waiting)
        seen = set(flow.consumers(x))
        while waiting and len(self.values) < _LONGEST:
            op = heapq.heappop(waiting)[1]
            with np.errstate(all="ignore"):
                value = self._evaluate(op)
            if value is not None:
                self.values[op] = value
                for reader in set(flow.consumers(op.outputs[0])) - seen:
                    seen.add(reader)
                    heapq.heappush(waiting, (flow.position(reader), reader))

    def _operand(self, tensor: tf.Tensor) -> Any:
        if tensor is self.x:
            return PROBE
        if not self._flow.is_parameter(tensor):
            return self.values.get(tensor.op) if tensor.value_index == 0 else None
        if (value := constant(tensor)) is not None and value.size == 1 and value.ndim <= 1:
            self.numbers.append(value.item())
            return np.float64(value.item())
        if tensor.op.type == "Neg":
            return -self._operand(tensor.op.inputs[0])
        number = 0.37 + math.sqrt(len(self.weights)) / 3
        return np.float64(self.weights.setdefault(tensor.name, (tensor, number))[1])

    def _evaluate(self, op: tf.Operation) -> np.ndarray | None:
        if op.type not in OP_TYPES and op.type not in _ON_STATISTICS:
            return None
        inputs = op.inputs if op.type in _FORMULAS else op.inputs[:1]
        operands = [self._operand(tensor) for tensor in inputs]
        if any(operand is None for operand in operands) or not any(map(np.ndim, operands)):
            return None
        whole = [np.shape(operand) == PROBE.shape for operand in operands]
        if op.type == "Mean":
            return operands[0].mean(-1, keepdims=True) if whole[0] and self._same_axes(op) else None
        if op.type in _ON_STATISTICS:
            return None if whole[0] else operands[0]
        if any(whole):
            statistics = [t for t, v in zip(inputs, operands, strict=True) if v.shape[1:] == (1,)]
            if not all(map(self._lines_up, statistics)) or not self._keeps_shape(op):
                return None
        if op.type == "LeakyRelu":
            return np.where(operands[0] > 0, operands[0], operands[0] * op.get_attr("alpha"))
        return operands[0] if op.type in _UNCHANGED else _FORMULAS[op.type](*operands)

    def _keeps_shape(self, op: tf.Operation) -> bool:
        return op.outputs[0].shape == self.x.shape

    def _same_axes(self, mean: tf.Operation) -> bool:
        given = constant(mean.inputs[1])
        if given is None or not given.size:
            return False
        axes = tuple(sorted((given.reshape(-1) % self.x.shape.rank).tolist()))
        self.axes = self.axes or axes
        return axes == self.axes

    def _lines_up(self, statistic: tf.Tensor) -> bool:
        missing = self.x.shape.rank - (statistic.shape.rank or 0)
        if statistic.shape.rank is None or missing < 0:
            return False
        pairs = enumerate(zip((1,) * missing + sizes_of(statistic), self.x.shape, strict=True))
        return all(own == size or (own == 1 and axis in self.axes) for axis, (own, size) in pairs)

    def behind(self, last: tf.Operation) -> tuple[tf.Operation, ...]:
        found = set(reachable([last], lambda op: [p for p in producers(op) if p in self.values]))
        return tuple(op for op in self.values if op in found)

    def closed(self, ops: tuple[tf.Operation, ...]) -> bool:
        """Whether the network reads nothing of `ops` but the last one's output."""
        return not any(
            self._flow.is_output(op.outputs[0]) or not set(self._flow.readers(op)) <= set(ops)
            for op in ops[:-1]
        )

    def containing(self, op: tf.Operation) -> Iterator[tuple[tuple[tf.Operation, ...], np.ndarray]]:
        """Each closed expression that has `op` and the shape of `x`, shortest first."""
        for last, value in self.values.items():
            if value.shape == PROBE.shape and op in (ops := self.behind(last)) and self.closed(ops):
                yield ops, value
