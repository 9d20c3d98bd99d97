"""Reads facts off a .tflite file."""

from collections import Counter

from qat.litert.builder import Op, schema

_NAMES = {code: name for name, code in vars(Op).items() if name.isupper()}


def float_operators(content: bytes) -> Counter[str]:
    """How often each operator that reads or writes float32 occurs."""
    model = schema.ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]
    floats = {i for i, t in enumerate(graph.tensors) if t.type == schema.TensorType.FLOAT32}
    return Counter(
        _NAMES[model.operatorCodes[op.opcodeIndex].builtinCode]
        for op in graph.operators
        if floats.intersection([*op.inputs, *op.outputs])
    )
