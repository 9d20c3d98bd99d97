"""Runs a .tflite file in LiteRT's default interpreter."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def predict(content: bytes, inputs: Sequence[np.ndarray], batch_size: int = 64) -> list[np.ndarray]:
    interpreter = Interpreter(model_content=content)
    ins, outs = interpreter.get_input_details(), interpreter.get_output_details()
    if ins[0]["shape_signature"][0] != -1:
        batch_size = ins[0]["shape"][0]
    results = []
    for start in range(0, len(inputs[0]), batch_size):
        batch = [array[start : start + batch_size] for array in inputs]
        for detail, array in zip(ins, batch, strict=True):
            interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
        for detail, array in zip(ins, batch, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(detail["index"]) for detail in outs])
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
