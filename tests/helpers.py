"""Small models, and LiteRT's interpreter as the independent judge."""

import subprocess
import sys
from collections import Counter

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import qat

OPERATOR_NAMES = {
    code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
}
CLASSES = 4
ONLY_AT_THE_ENDS = {"QUANTIZE": 1, "DEQUANTIZE": 1}


def images(count=64, shape=(12, 12, 3), seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def labels(x):
    """Learnable: the signs of two channels' means."""
    return 2 * (x[..., 0].mean((1, 2)) > 0) + (x[..., 1].mean((1, 2)) > 0).astype(np.int32)


def randomized(model, seed=0):
    """Moves biases and batch norms off their initial values, at which errors would hide."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) == 1 and "float" in str(weight.dtype):
            positive = "gamma" in weight.name or "variance" in weight.name
            weight.assign(rng.uniform(*((0.5, 1.5) if positive else (-0.3, 0.3)), weight.shape))
    return model


def network(keras, body, shape=(12, 12, 3)):
    """`body(layers, x)` as a functional model."""
    x = keras.Input(shape)
    return randomized(keras.Model(x, body(keras.layers, x)))


def small_net(keras, activation=None):
    def body(layers, x):
        x = layers.Conv2D(8, 3, padding="same", use_bias=False, name="stem")(x)
        skip = layers.ReLU(6.0)(layers.BatchNormalization(momentum=0.8, name="stem_bn")(x))
        x = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(skip)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
        x = layers.Add(name="residual")([skip, layers.Conv2D(8, 1, name="project")(x)])
        x = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x))
        return layers.Dense(CLASSES, activation, name="head")(x)

    return network(keras, body)


def calibrated(model, x=None, **options):
    quantized = qat.quantize_model(model, **options)
    qat.calibrate(quantized, images() if x is None else x)
    return quantized


def fit(model, x, y=None, steps=1, optimizer="sgd", loss="mse"):
    if getattr(model, "optimizer", None) is None:
        model.compile(optimizer, loss)
    y = np.zeros([len(x), 1], np.float32) if y is None else y
    data = tf.data.Dataset.from_tensors((x, y)).repeat(steps)
    return model.fit(data, verbose=0).history["loss"][0]


def ranges(model):
    return {key: variable.numpy() for key, variable in model.qat_ranges.items()}


def run_litert(path, *inputs):
    interpreter = Interpreter(str(path))
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(detail["index"], value.shape, strict=True)
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def read_litert(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def float_operators(path):
    """How often each operator that reads or writes float32 occurs."""
    model = read_litert(path)
    graph = model.subgraphs[0]
    return Counter(
        OPERATOR_NAMES[model.operatorCodes[op.opcodeIndex].builtinCode]
        for op in graph.operators
        if any(
            graph.tensors[t].type == schema.TensorType.FLOAT32
            for t in (*op.inputs, *op.outputs)
            if t >= 0
        )
    )


def executed_ops(function, *arguments):
    """How often each type of op occurs in the optimised graphs that a tf.function runs."""
    from tensorflow.python.eager import context

    with context.collect_graphs() as graphs:
        function(*arguments)
    return Counter(node.op for graph in graphs for node in graph.node)


def run_qat(*arguments, fails=False, **options):
    """Runs the command, and returns all that it printed."""
    command = [sys.executable, "-m", "qat", *map(str, arguments)]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert (result.returncode != 0) == fails, result.stdout[-3000:]
    return result.stdout


def saved_values(checkpoint):
    reader = tf.train.load_checkpoint(str(checkpoint))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
