"""Assembles the file: our own integer operators, and the converter's float ones between them."""

from typing import Any

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.frontends.program import Traced
from qat.grid import INT8_OFFSET
from qat.litert import float_part
from qat.litert.builder import Builder, Op, Quantization
from qat.litert.operators import EMITTERS, Site, computed_operands
from qat.rewriters.patterns.linear import Linear
from qat.rewriters.phase import grids
from qat.rewriters.plan import Node
from qat.rewriters.table import KINDS, Scale


def _require_inference(node: Node) -> None:
    match = node.match
    norm = match.detail.normalization if isinstance(match.detail, Linear) else None
    opaque = match.kind == "batch_norm" and norm is None
    if match.kind == "dropout" or opaque or (norm and norm.training):
        raise QatError(
            f"{node.path} has a dropout or batch norm that may run in training mode, which LiteRT "
            "cannot do; let it follow the model's `training` argument, or build it for inference"
        )


def _parameters(wrapped: Any, nodes: tuple[Node, ...]) -> list[dict[str, tf.Tensor]]:
    tensors = [
        n.match.detail.tensors() if isinstance(n.match.detail, Linear) else {} for n in nodes
    ]
    values = wrapped.prune([], tensors)()
    for node, named in zip(nodes, values, strict=True):
        for name, value in named.items():
            if not np.isfinite(value).all():
                raise QatError(
                    f"the {name} of {node.path} holds NaN or infinity; training has diverged, so "
                    "export an earlier checkpoint"
                )
    return values


class Writer:
    """`wrapped` is the function in whose graph `traced` lies."""

    def __init__(
        self, wrapped: Any, traced: Traced, inputs: dict[str, tf.Tensor], table: tf.Tensor
    ):
        self._plan, self._inputs, self._outputs = traced.plan, inputs, traced.outputs
        self._ending, nodes = traced.ending, self._plan.nodes
        for node in nodes:
            _require_inference(node)
        self._grids = grids(self._plan, table, True)
        self._parameters = _parameters(wrapped, nodes)
        needed = [entrance.tensor for entrance in self._plan.entrances]
        needed += [tensor for node in nodes for tensor in computed_operands(node)]
        available = [*inputs.values(), *(node.match.output for node in nodes)]
        self._part = float_part.convert(wrapped, available, [*needed, *self._outputs.values()])
        self._builder = Builder(self._part.model)
        # The file's tensors, by the name of the graph's.
        self._plain = self._part.inputs | self._part.outputs
        self._integers: dict[str, int] = {}

    def write(self, integer_io: bool) -> bytes:
        builder = self._builder
        entering = {}
        for tensor, key in self._plan.entrances:
            entering[tensor.name] = self._integer_tensor(key, tensor)
            self._integers[tensor.name] = self._clamped(key, tensor, entering[tensor.name])
        for node, parameters in zip(self._plan.nodes, self._parameters, strict=True):
            self._integers[node.match.output.name] = self._node(node, parameters)

        inputs = {}
        for name, tensor in self._inputs.items():
            if integer_io and tensor.dtype.is_floating:
                if tensor.name not in entering or tensor.name in self._part.inputs:
                    raise _no_integers("input", name)
                inputs[name] = entering.pop(tensor.name)
            else:
                inputs[name] = self._plain_tensor(name, tensor)
            builder[inputs[name]].name = name
        for name, integers in entering.items():
            builder.operator(Op.QUANTIZE, 2, [self._plain[name]], integers)

        produced = {node.match.output.name for node in self._plan.nodes}
        outputs = {}
        for name, tensor in self._outputs.items():
            if integer_io and tensor.dtype.is_floating and not self._ending:
                if tensor.name not in produced:
                    raise _no_integers("output", name)
                outputs[name] = self._integers[tensor.name]
            else:
                outputs[name] = self._plain_tensor(name, tensor)
        for name in sorted(produced & self._plain.keys()):
            builder.operator(Op.DEQUANTIZE, 2, [self._integers[name]], self._plain[name])
        if ending := self._ending:
            results = {name: builder.tensor(name, [], "float32") for name in ending.outputs}
            builder.custom_operator(
                ending.name, ending.attributes, [*outputs.values()], [*results.values()]
            )
            outputs = results
        return builder.finish(inputs, outputs)

    def _plain_tensor(self, name: str, tensor: tf.Tensor) -> int:
        if tensor.name not in self._plain:
            self._plain[tensor.name] = self._builder.tensor(
                name, tensor.shape.as_list(), tensor.dtype.name
            )
        self._builder[self._plain[tensor.name]].name = name
        return self._plain[tensor.name]

    def _quantization(self, tensor: tf.Tensor) -> Quantization:
        scale, zero_point, _, _ = self._grids[self._plan.quantizers[tensor.name]].packed.numpy()
        return Quantization([scale], int(zero_point) - INT8_OFFSET)

    def _integer_tensor(self, name: str, like: tf.Tensor) -> int:
        return self._builder.tensor(name, like.shape.as_list(), "int8", self._quantization(like))

    def _clamped(self, key: str, like: tf.Tensor, integers: int) -> int:
        """A narrow grid starts at int8's bottom, so only its top needs an operator."""
        bits = self._plan.quantizers[like.name].bits
        if bits == 8:
            return integers
        self._builder[integers].name = f"{key}/unclamped"
        top = np.array([2**bits - 1 - INT8_OFFSET], np.int8)
        limit = self._builder.constant(f"{key}/top", top, self._quantization(like))
        return self._builder.operator(
            Op.MINIMUM, 2, [integers, limit], self._integer_tensor(key, like)
        )

    def _node(self, node: Node, parameters: dict[str, tf.Tensor]) -> int:
        match = node.match
        inputs = [self._integers[tensor.name] for tensor in match.inputs]
        if match.kind == "identity":
            return inputs[0]
        output = self._integer_tensor(node.key, match.output)
        operands = [self._plain[tensor.name] for tensor in computed_operands(node)]
        EMITTERS[match.kind](Site(self._builder, node, inputs, output, parameters, operands))
        if KINDS[match.kind].scale is Scale.OWN:
            return self._clamped(node.key, match.output, output)
        return output


def _no_integers(role: str, name: str) -> QatError:
    return QatError(
        f"the {role} {name!r} belongs to an op that stays float, so it has no int8 form; "
        "see qat.plan(model), or export without integer_io"
    )
