"""The version of each operator that a file asks for, so that an old runtime says no."""

from ai_edge_litert import schema_py_generated as schema

Op = schema.BuiltinOperator

# The first versions with all that we use in int8, and in int16. Any other operator has 2 and 3.
_VERSIONS = {
    Op.CONV_2D: (3, 4),
    Op.DEPTHWISE_CONV_2D: (3, 5),
    Op.TRANSPOSE_CONV: (4, 4),
    Op.FULLY_CONNECTED: (5, 7),
    Op.ADD: (2, 3),
    Op.MUL: (2, 4),
    Op.MINIMUM: (2, 4),
    Op.MAXIMUM: (2, 4),
    Op.PACK: (2, 3),
    Op.GATHER: (5, 5),
    Op.SLICE: (5, 5),
    Op.STRIDED_SLICE: (6, 6),
    Op.TRANSPOSE: (6, 6),
    Op.PAD: (4, 4),
    Op.PADV2: (4, 4),
    Op.RESIZE_BILINEAR: (3, 4),
    Op.RESIZE_NEAREST_NEIGHBOR: (3, 4),
    Op.TILE: (3, 3),
    Op.LEAKY_RELU: (2, 2),
    Op.SUM: (2, 2),
    **dict.fromkeys((Op.RESHAPE, Op.SHAPE, Op.HARD_SWISH, Op.PRELU, Op.ELU), (1, 1)),
    Op.QUANTIZE: (2, 2),
}
_GROUPED_CONVOLUTION, _PER_CHANNEL_DENSE = 6, 12
_PACKED = {Op.CONV_2D: 7, Op.DEPTHWISE_CONV_2D: 7, Op.FULLY_CONNECTED: 10}


def version(code: int, tensors: list[schema.TensorT]) -> int:
    """`tensors` are the operator's inputs and its output."""
    types = {tensor.type for tensor in tensors}
    needed = [_VERSIONS.get(code, (2, 3))[schema.TensorType.INT16 in types]]
    if schema.TensorType.INT4 in types:
        needed.append(_PACKED[code])
    if code == Op.CONV_2D and tensors[0].shape[3] != tensors[1].shape[3]:
        needed.append(_GROUPED_CONVOLUTION)
    if code == Op.FULLY_CONNECTED and len(tensors[1].quantization.scale) > 1:
        needed.append(_PER_CHANNEL_DENSE)
    return max(needed)
