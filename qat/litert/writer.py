"""Assembles the file: our own integer operators, and the converter's float ones between them."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from qat.errors import QatError
from qat.frontends.pieces import cut
from qat.frontends.program import Traced
from qat.kernels.interface import UNBOUNDED, Bounds
from qat.litert import float_part
from qat.litert.builder import Builder, Op, Quantization
from qat.litert.layers import fused_bounds
from qat.litert.operators import EMITTERS
from qat.litert.site import Site
from qat.rewriters.dataflow import Dataflow, constant, values_of
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.phase import grids
from qat.rewriters.plan import Node, Plan
from qat.rewriters.table import KINDS, Scale


class Written(NamedTuple):
    content: bytes
    integers: dict[str, int]  # The file's tensor for each of the plan's that it needs, by name.


def _require_inference(node: Node) -> None:
    match = node.match
    norm = match.detail.normalization if isinstance(match.detail, Linear) else None
    opaque = match.kind == "batch_norm" and match.detail is None
    if match.kind == "dropout" or opaque or (norm and norm.training):
        raise QatError(
            f"{node.path} has a dropout or batch norm that may run in training mode, which LiteRT "
            "cannot do; let it follow the model's `training` argument, or build it for inference"
        )


def _weights_of(node: Node) -> dict[str, tf.Tensor]:
    detail = node.match.detail
    if node.match.kind == "embedding":
        return {"table": values_of(detail.kernel)}
    return detail.tensors() if isinstance(detail, Linear) else {}


def _values(wrapped: Any, plan: Plan) -> list[dict[str, tf.Tensor]]:
    """The weights of each node, then the plan's own, and then its constant entrances."""
    flow = Dataflow(wrapped.graph.get_operations() if plan.weights else (), inputs=())
    constants = {
        key: tensor
        for tensor, key, _ in plan.entrances
        if key in plan.weights and flow.is_parameter(tensor)
    }
    with wrapped.graph.as_default():
        weights = {key: values_of(weight) for key, weight in plan.weights.items()}
        tensors = [*map(_weights_of, plan.nodes), weights, constants]
    values = cut(wrapped, [], tensors)()
    for path, named in zip(
        [*(node.path for node in plan.nodes), *["the model"] * 2], values, strict=True
    ):
        for name, value in named.items():
            if not np.isfinite(value).all():
                raise QatError(
                    f"the {name} of {path} holds NaN or infinity; training has diverged, so "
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
        *self._parameters, weights, self._constants = _values(wrapped, self._plan)
        self._grids = grids(self._plan, table, True, weights)
        with wrapped.graph.as_default():
            self._operands = [
                ()
                if node.match.kind == "identity"
                else EMITTERS[node.match.kind].operands(node.match)
                for node in nodes
            ]
        needed = [tensor for tensor, key, _ in self._plan.entrances if key not in self._constants]
        needed += [tensor for some in self._operands for tensor in some if constant(tensor) is None]
        needed += self._outputs.values()
        self._part = float_part.convert(wrapped, traced, list(inputs.values()), needed)
        self._builder = Builder(self._part.model)
        # The file's tensors, by the name of the graph's.
        self._plain = self._part.inputs | self._part.outputs
        self._integers: dict[str, int] = {}

    def write(self, integer_io: bool, packed: bool | None) -> Written:
        builder = self._builder
        self._packed_bits = {None: (4,), True: (2, 3, 4), False: ()}[packed]
        entering = {}
        for tensor, key, _ in self._plan.entrances:
            integers = self._integer_tensor(key, tensor)
            if key in self._constants:
                self._integers[tensor.name] = builder.rounded(key, self._constants[key], integers)
            else:
                entering[tensor.name] = integers
                self._integers[tensor.name] = self._clamped(key, tensor, integers)
        plain_inputs = {name: self._plain_tensor(name, x) for name, x in self._inputs.items()}
        for parts in zip(self._plan.nodes, self._parameters, self._operands, strict=True):
            self._integers[parts[0].match.output.name] = self._node(*parts)

        inputs = {}
        for name, tensor in self._inputs.items():
            inputs[name] = plain_inputs[name]
            if integer_io and tensor.dtype.is_floating:
                if tensor.name not in entering or tensor.name in self._part.read:
                    raise _no_integers("input", name)
                inputs[name] = entering.pop(tensor.name)
                builder.operator(Op.DEQUANTIZE, [inputs[name]], plain_inputs[name])
            builder[inputs[name]].name = name
        for name, integers in entering.items():
            builder.operator(Op.QUANTIZE, [self._plain[name]], integers)

        produced = {layer.match.output.name for layer in self._plan.layers}
        outputs = {}
        for name, tensor in self._outputs.items():
            if integer_io and tensor.dtype.is_floating and not self._ending:
                if tensor.name not in produced:
                    raise _no_integers("output", name)
                outputs[name] = self._integers[tensor.name]
            else:
                outputs[name] = self._plain_tensor(name, tensor)
        for name in sorted(produced & self._plain.keys()):
            builder.operator(Op.DEQUANTIZE, [self._integers[name]], self._plain[name])
        if ending := self._ending:
            results = {name: builder.tensor(name, [], "float32") for name in ending.outputs}
            builder.custom_operator(
                ending.name, ending.attributes, [*outputs.values()], [*results.values()]
            )
            outputs = results
        content, numbers = builder.finish(inputs, outputs)
        weights = {tensor.name for tensor, key, _ in self._plan.entrances if key in self._constants}
        kept = ((name, t) for name, t in self._integers.items() if name not in weights)
        return Written(content, {name: numbers[t] for name, t in kept if t in numbers})

    def _plain_tensor(self, name: str, tensor: tf.Tensor) -> int:
        if tensor.name not in self._plain:
            self._plain[tensor.name] = self._builder.tensor(
                name, tensor.shape.as_list(), tensor.dtype.name
            )
        self._builder[self._plain[tensor.name]].name = name
        return self._plain[tensor.name]

    def _integer_tensor(self, name: str, like: tf.Tensor) -> int:
        """A narrow grid starts at the bottom of its type."""
        quantizer = self._plan.quantizers[like.name]
        scale, zero_point, _, _ = self._grids[quantizer].packed.numpy()
        dtype = "int16" if quantizer.bits > 8 else "int8"
        how = Quantization([scale], int(zero_point) + np.iinfo(dtype).min)
        return self._builder.tensor(name, like.shape.as_list(), dtype, how)

    def _clamped(self, key: str, like: tf.Tensor, integers: int, bounds: Bounds = UNBOUNDED) -> int:
        """Adds what the operator's own saturation and activation leave of the grid and `bounds`."""
        builder = self._builder
        scale, zero_point, top, _ = self._grids[self._plan.quantizers[like.name]].packed.numpy()
        limits = np.iinfo(builder.dtype(integers))

        def codes(ends: Bounds, highest: float) -> np.ndarray:
            return (
                np.clip(np.rint(np.array(ends, np.float32) / scale) + zero_point, 0, highest)
                + limits.min
            )

        done = codes(fused_bounds(bounds), limits.max - limits.min)
        for code, wanted, has in zip(
            (Op.MAXIMUM, Op.MINIMUM), codes(bounds, top), done, strict=True
        ):
            if wanted != has:
                builder[integers].name = f"{key}/before_{code}"
                value = np.array([wanted], limits.dtype)
                limit = builder.constant(
                    f"{key}/limit_{code}", value, builder.quantization(integers)
                )
                integers = builder.operator(
                    code, [integers, limit], self._integer_tensor(key, like)
                )
        return integers

    def _operand(self, key: str, tensor: tf.Tensor) -> int:
        value = constant(tensor)
        return self._plain[tensor.name] if value is None else self._builder.indices(key, value)

    def _node(self, node: Node, parameters: dict[str, tf.Tensor], operands: Any) -> int:
        match = node.match
        inputs = [self._integers[tensor.name] for tensor in match.inputs]
        if match.kind == "identity":
            return inputs[0]
        output = self._integer_tensor(node.key, match.output)
        given = [self._operand(f"{node.key}/operand_{i}", t) for i, t in enumerate(operands)]
        bits = [self._plan.quantizers[tensor.name].bits for tensor in match.inputs]
        EMITTERS[match.kind].emit(
            Site(self._builder, node, inputs, bits, output, parameters, given, self._packed_bits)
        )
        if KINDS[match.kind].scale is Scale.OWN:
            return self._clamped(node.key, match.output, output, match.bounds)
        return output


def _no_integers(role: str, name: str) -> QatError:
    return QatError(
        f"the {role} {name!r} belongs to an op that stays float, so it has no int8 form; "
        "see qat.plan(model), or export without integer_io"
    )
