"""What an operator's emitter works with."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qat.litert.builder import Builder, Quantization
from qat.rewriters.match import Match
from qat.rewriters.plan import Node


@dataclass(frozen=True, eq=False)
class Site:
    """One node, with its tensors in the file."""

    builder: Builder
    node: Node
    inputs: list[int]
    input_bits: list[int]
    output: int
    parameters: dict[str, tf.Tensor]  # The values of a layer's weights.
    operands: list[int]  # What its emitter's `operands` asked for.
    packed_bits: Container[int]  # The widths of weights that are stored two to a byte.

    @property
    def match(self) -> Match:
        return self.node.match

    @property
    def is_int16(self) -> bool:
        return self.builder.dtype(self.output) == "int16"

    def emit(self, code: int, *more_inputs: int, settings: Any = None) -> None:
        inputs = [*self.inputs, *self.operands, *more_inputs]
        self.builder.operator(code, inputs, self.output, settings)

    def indices(self, name: str, values: object) -> int:
        return self.builder.indices(f"{self.node.key}/{name}", values)

    def tensor(self, name: str, sizes: Sequence[int | None], how: Quantization) -> int:
        dtype = self.builder.dtype(self.output)
        return self.builder.tensor(f"{self.node.key}/{name}", sizes, dtype, how)


@dataclass(frozen=True)
class Emitter:
    emit: Callable[[Site], None]
    # The graph's tensors, such as shapes and indices, that it needs besides its inputs.
    operands: Callable[[Match], Sequence[tf.Tensor]] = lambda match: ()
