"""Adds tensors and operators to a LiteRT flatbuffer, in any order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from qat.litert.versions import version
from qat.rewriters.dataflow import inputs_first

Op = schema.BuiltinOperator
SIGNATURE = "serving_default"


class Quantization(NamedTuple):
    """One scale, or one for each index along `axis`."""

    scales: Sequence[float] | np.ndarray
    zero_point: int = 0
    axis: int = 0


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))  # The schema asks for it; the generated code forgets.
        return super().Pack(builder)


def options(name: str, **fields: Any) -> Any:
    result = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        getattr(result, field)  # A misspelt field would be dropped silently.
        setattr(result, field, value)
    return result


def packed(model: schema.ModelT) -> bytes:
    model.buffers = [_AlignedBuffer(buffer.data) for buffer in model.buffers]
    size = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
    builder = flatbuffers.Builder(size + 2**20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class Builder:
    """Starts from the float part of the model, if there is one. Tensors are numbers."""

    def __init__(self, float_part: schema.ModelT | None) -> None:
        self._model = float_part or schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[schema.SubGraphT(name="main")], buffers=[]
        )
        self._model.buffers = self._model.buffers or [schema.BufferT()]
        self._model.operatorCodes = self._model.operatorCodes or []
        self._graph = self._model.subgraphs[0]
        self._graph.tensors = self._graph.tensors or []
        self._graph.operators = self._graph.operators or []
        self._buffers: dict[bytes, int] = {}
        self._codes: dict[tuple[int, int], int] = {}

    def __getitem__(self, tensor: int) -> schema.TensorT:
        return self._graph.tensors[tensor]

    def dtype(self, tensor: int) -> str:
        return "int16" if self[tensor].type == schema.TensorType.INT16 else "int8"

    def sizes(self, tensor: int) -> list[int | None]:
        sizes = self[tensor].shapeSignature or self[tensor].shape
        return [None if size < 0 else size for size in sizes]

    def quantization(self, tensor: int) -> Quantization:
        parameters = self[tensor].quantization
        return Quantization(parameters.scale, int(parameters.zeroPoint[0]))

    def tensor(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: str,
        quantization: Quantization | None = None,
    ) -> int:
        tensor = schema.TensorT(name=name, type=getattr(schema.TensorType, dtype.upper()))
        tensor.shape, tensor.hasRank = [1 if size is None else size for size in shape], True
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if quantization:
            scales = np.asarray(quantization.scales, np.float32)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales,
                zeroPoint=np.full(len(scales), quantization.zero_point, np.int64),
                quantizedDimension=quantization.axis if len(scales) > 1 else 0,
            )
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def constant(
        self,
        name: str,
        values: np.ndarray,
        quantization: Quantization | None = None,
        packed: bool = False,
    ) -> int:
        """`packed` stores two values in each byte, the first in its low half."""
        tensor = self.tensor(
            name, values.shape, "int4" if packed else values.dtype.name, quantization
        )
        if packed:
            halves = np.append(values.ravel(), np.zeros(values.size % 2, np.int8)).view(np.uint8)
            values = (halves[0::2] & 15) | (halves[1::2] << 4)
        content, buffers = values.tobytes(), self._model.buffers
        if content not in self._buffers:  # A layer that is used several times is stored once.
            self._buffers[content] = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        self[tensor].buffer = self._buffers[content]
        return tensor

    def rounded(self, name: str, values: Any, like: int) -> int:
        """A constant on the grid of the tensor `like`."""
        how, limits = self.quantization(like), np.iinfo(self.dtype(like))
        codes = np.rint(np.asarray(values) * (np.float32(1) / how.scales[0])) + how.zero_point
        return self.constant(name, np.clip(codes, limits.min, limits.max).astype(limits.dtype), how)

    def indices(self, name: str, values: Any) -> int:
        return self.constant(name, np.asarray(values, np.int32))

    def operator(self, code: int, inputs: Sequence[int], output: int, settings: Any = None) -> int:
        """Returns `output`."""
        needed = version(code, [self[tensor] for tensor in (*inputs, output)])
        if (code, needed) not in self._codes:
            self._codes[code, needed] = len(self._model.operatorCodes)
            self._model.operatorCodes.append(
                schema.OperatorCodeT(
                    builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=needed
                )
            )
        operator = schema.OperatorT(self._codes[code, needed], list(inputs), [output])
        if settings is not None:
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(settings).__name__[:-1]
            )
            operator.builtinOptions = settings
        self._graph.operators.append(operator)
        return output

    def custom_operator(
        self,
        name: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        codes = self._model.operatorCodes
        codes.append(schema.OperatorCodeT(Op.CUSTOM, name, 1, Op.CUSTOM))
        settings = np.frombuffer(flexbuffers.Dumps(dict(attributes)), np.uint8)
        self._graph.operators.append(
            schema.OperatorT(len(codes) - 1, list(inputs), list(outputs), customOptions=settings)
        )

    def _code_of(self, operator: schema.OperatorT) -> int:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return max(code.builtinCode, code.deprecatedBuiltinCode)

    def _needed_operators(self, outputs: Sequence[int]) -> list[schema.OperatorT]:
        """In an order in which they can run."""
        producer = {int(out): op for op in self._graph.operators for out in op.outputs}
        for op in self._graph.operators:  # A shape can be read off the integers.
            source = producer.get(op.inputs[0]) if self._code_of(op) == Op.SHAPE else None
            if source and self._code_of(source) == Op.DEQUANTIZE:
                op.inputs = source.inputs

        def producers(tensors: Sequence[int]) -> list[schema.OperatorT]:
            return [producer[tensor] for tensor in tensors if tensor in producer]

        return inputs_first(producers(outputs), lambda op: producers(op.inputs))

    def finish(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> tuple[bytes, dict[int, int]]:
        """The file, and the numbers that the tensors have in it."""
        graph = self._graph
        graph.operators = self._needed_operators(list(outputs.values()))
        used = {*inputs.values(), *outputs.values()}
        used.update(t for op in graph.operators for t in (*op.inputs, *op.outputs) if t >= 0)
        renumbered = {old: new for new, old in enumerate(sorted(used))} | {-1: -1}
        graph.tensors = [graph.tensors[old] for old in sorted(used)]
        for op in graph.operators:
            op.inputs, op.outputs = (
                [renumbered[t] for t in ends] for ends in (op.inputs, op.outputs)
            )
        graph.inputs, graph.outputs = (
            [renumbered[t] for t in e.values()] for e in (inputs, outputs)
        )
        named_inputs, named_outputs = (
            [schema.TensorMapT(name, renumbered[tensor]) for name, tensor in ends.items()]
            for ends in (inputs, outputs)
        )
        self._model.signatureDefs = [schema.SignatureDefT(named_inputs, named_outputs, SIGNATURE)]
        self._model.description = "qat"
        self._model.metadata = None  # The converter's describes only the float part.
        return packed(self._model), renumbered
