"""Runs a .tflite file in LiteRT's default interpreter."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from qat.litert.builder import packed, schema


class Runner:
    def __init__(self, content: bytes, threads: int | None = None) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=threads)
        self.inputs = self._interpreter.get_input_details()
        self._shapes: list[tuple[int, ...]] | None = None

    def __call__(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        if (shapes := [array.shape for array in batch]) != self._shapes:
            for detail, shape in zip(self.inputs, shapes, strict=True):
                interpreter.resize_tensor_input(detail["index"], shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
            self._outputs = [detail["index"] for detail in interpreter.get_output_details()]
        for detail, array in zip(self.inputs, batch, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, self._outputs))


def predict(content: bytes, inputs: Sequence[np.ndarray], batch_size: int = 64) -> list[np.ndarray]:
    run = Runner(content)
    if run.inputs[0]["shape_signature"][0] != -1:
        batch_size = run.inputs[0]["shape"][0]
    starts = range(0, len(inputs[0]), batch_size)
    results = [run([array[start : start + batch_size] for array in inputs]) for start in starts]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def real_values(
    content: bytes, tensors: Mapping[str, int]
) -> Callable[[Sequence[np.ndarray]], dict[str, np.ndarray]]:
    """A function from inputs to what these integer tensors stand for.

    It runs a copy of the file that has them as outputs, since a delegate hides any other.
    """
    model = schema.ModelT.InitFromPackedBuf(content)
    graph, numbers = model.subgraphs[0], list(dict.fromkeys(tensors.values()))
    graph.outputs, model.signatureDefs = numbers, None
    run = Runner(packed(model))

    def values(batch: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        real = {}
        for number, codes in zip(numbers, run(batch), strict=True):
            how = graph.tensors[number].quantization
            real[number] = (codes - np.float32(how.zeroPoint[0])) * how.scale[0]
        return {name: real[number] for name, number in tensors.items()}

    return values
