"""A read-only view of the part of a graph that computes a network."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

Item = TypeVar("Item")

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
VARIABLE_OPS = frozenset({"ReadVariableOp", "VariableV2", "Variable"})
KERNEL_OPS = frozenset(
    {"Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "BatchMatMulV2", "Einsum"}
)


_COPIES = frozenset(
    {"Identity", "Reshape", "ExpandDims", "Tile", "BroadcastTo", "Slice", "StridedSlice"}
    | {"GatherV2", "ResourceGather"}
)


_KEEP_SIZE = _COPIES | {
    "Add",
    "AddV2",
    "Sub",
    "Mul",
    "Neg",
    "Select",
    "SelectV2",
    "Cast",
    "Transpose",
}
_HUGE = 1e4  # Masks use -1e4 or less.


def reachable(
    starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]
) -> Iterator[Item]:
    """Depth first, `starts` included. Deep models would overflow a recursive walk."""
    stack, seen = list(starts)[::-1], set()
    while stack:
        op = stack.pop()
        if op not in seen:
            seen.add(op)
            yield op
            stack.extend(list(neighbours(op))[::-1])


def producers(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def readers(op: tf.Operation) -> list[tf.Operation]:
    return [reader for output in op.outputs for reader in output.consumers()]


def skip_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def values_of(weight: tf.Tensor) -> tf.Tensor:
    """Reads it, if it is a variable's handle."""
    is_handle = weight.dtype == tf.resource
    return tf.raw_ops.ReadVariableOp(resource=weight, dtype=tf.float32) if is_handle else weight


def constant(tensor: tf.Tensor) -> Any:
    """The tensor's value as an array, or None if it is not a constant."""
    value = tf.get_static_value(skip_identities(tensor))
    return None if value is None else np.asarray(value)


def is_learned(tensor: tf.Tensor) -> bool:
    behind = reachable([tensor.op], lambda op: () if op.type in SHAPE_OPS else producers(op))
    return any(op.type in VARIABLE_OPS or op.type == "ResourceGather" for op in behind)


def inputs_first(items: Iterable[Item], inputs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """`items` and what they depend on, in their own order where that can run. Cycles are cut."""
    ordered, seen = [], set()
    stack = [(item, False) for item in items][::-1]
    while stack:
        item, ready = stack.pop()
        if ready:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((other, False) for other in list(inputs(item))[::-1])]
    return ordered


def needed_for(outputs: Sequence[tf.Tensor], region: Sequence[tf.Operation]) -> list[tf.Operation]:
    """The ops of `region` that `outputs` depend on."""
    inside = set(region)
    starts = (tensor.op for tensor in outputs)
    needed = set(reachable(starts, lambda op: producers(op) if op in inside else ()))
    return [op for op in region if op in needed]


class Dataflow:
    """Sorts the tensors of `ops`, which are in the order of their making, into three kinds.

    An activation depends on the values of `inputs`. A parameter depends on variables and constants
    alone. The rest, such as shapes and random noise, is neither. No fusion reaches past `outputs`.
    Without any, the graph is open-ended: it may hold clones, losses and postprocessing.
    """

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor] = (),
    ) -> None:
        self.ops = ops
        self.open_ended = not outputs
        self._positions = {op: index for index, op in enumerate(ops)}
        self._input_names = {tensor.name for tensor in inputs}
        self._huge: set[tf.Operation] = set()
        self._sized: set[tf.Operation] = set()  # The constants that have been looked at.
        self._noise: set[tf.Operation] = set()
        self._output_names = {tensor.name for tensor in outputs}
        self._activations = {tensor.name for tensor in inputs}
        self._parameters: set[tf.Operation] = set()
        self._consumers: dict[str, list[tf.Operation]] = defaultdict(list)
        for op in self.ops:
            self._classify(op)

    def _classify(self, op: tf.Operation) -> None:
        if op.type in SHAPE_OPS:
            return
        for name in {tensor.name for tensor in op.inputs}:
            self._consumers[name].append(op)
        carried = op.inputs if op.type in _KEEP_SIZE else op.inputs[: op.type == "RealDiv"]
        if any(self.is_huge(tensor) for tensor in carried if tensor.dtype.is_floating):
            self._huge.add(op)
        if any(map(self.is_activation, op.inputs)):
            self._activations.update(tensor.name for tensor in op.outputs)
        elif "Random" in op.type or any(map(self.is_noise, op.inputs)):
            self._noise.add(op)
        elif op.type in VARIABLE_OPS or self._of_parameters(op):
            self._parameters.add(op)

    def _of_parameters(self, op: tf.Operation) -> bool:
        if op.type == "Range":  # Of positions, which are constant only where the length is known.
            return False
        if op.type.startswith("Collective"):  # A variable's mean over all workers.
            return self.is_parameter(op.inputs[0])
        operands = [tensor for tensor in op.inputs if tensor.dtype != tf.resource]
        reads = len(operands) == len(op.inputs) or op.type == "ResourceGather"
        return reads and bool(operands) and all(map(self.is_parameter, operands))

    @functools.cached_property
    def _before_kernels(self) -> set[tf.Operation]:
        return set(reachable((op for op in self.ops if op.type in KERNEL_OPS), producers))

    def in_network(self, op: tf.Operation) -> bool:
        """False if the op could be part of a loss, which only training has."""
        return not self.open_ended or op in self._before_kernels

    def decodes(self, op: tf.Operation, operand: tf.Tensor) -> bool:
        """Whether the op follows the last kernel with constants that 8 bits are too coarse for.

        Anchors turn offsets into pixels, say, or gains give each output its own unit.
        """
        if op in self._before_kernels or self.is_activation(operand) or is_learned(operand):
            return False
        value = constant(operand)
        is_number = value is not None and value.size == 1
        return not (is_number and (op.type in ("Mul", "RealDiv") or abs(value.item()) <= 8))

    def position(self, op: tf.Operation) -> int:
        return self._positions[op]

    def is_input(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self._input_names

    def is_huge(self, tensor: tf.Tensor) -> bool:
        """Whether it may hold a mask's large numbers, beside which a grid would lose all else."""
        if tensor.op.type == "Const" and tensor.op not in self._sized:
            self._sized.add(tensor.op)
            if tensor.dtype.is_floating and np.abs(constant(tensor)).max(initial=0) >= _HUGE:
                self._huge.add(tensor.op)
        return tensor.op in self._huge

    def is_noise(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self._noise

    def is_activation(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self._activations

    def is_parameter(self, tensor: tf.Tensor) -> bool:
        known = tensor.op in self._parameters or tensor.op.type == "Const"
        return known and not self.is_activation(tensor)

    def weight_behind(self, tensor: tf.Tensor) -> tf.Tensor:
        """The parameter, or the variable's handle, whose values the tensor only copies; or None.

        A tiled class token is a parameter only where the batch size is known, but has one anywhere.
        """
        while tensor.op.type in _COPIES and not self.is_activation(tensor):
            tensor = tensor.op.inputs[0]
        return tensor if self.is_parameter(tensor) or tensor.dtype == tf.resource else None

    def is_output(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self._output_names

    def consumers(self, tensor: tf.Tensor) -> list[tf.Operation]:
        """The network's ops that read the tensor's values. Losses and summaries do not count."""
        return self._consumers.get(tensor.name, [])

    def readers(self, op: tf.Operation) -> list[tf.Operation]:
        return [reader for output in op.outputs for reader in self.consumers(output)]

    def sole_consumer(self, tensor: tf.Tensor, *types: str) -> tf.Operation:
        """The op of one of these types that is all the network does with the tensor, or None."""
        consumers = self.consumers(tensor)
        if len(consumers) == 1 and consumers[0].type in types and not self.is_output(tensor):
            return consumers[0]
        return None
