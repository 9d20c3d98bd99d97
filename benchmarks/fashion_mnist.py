"""Accuracy on all of Fashion-MNIST: one more epoch in float, against one with qat, exported.

python benchmarks/fashion_mnist.py [--data /usr/share/datasets/fashion-mnist]
"""

import tempfile
from pathlib import Path

import numpy as np
import tf_keras as keras
from absl import app, flags
from ai_edge_litert.interpreter import Interpreter

import qat
from qat.demo.datasets import mnist_format
from qat.demo.network import mobilenet, train
from qat.litert.running import predict

DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "MNIST-format files.")
EPOCHS = flags.DEFINE_integer("epochs", 4, "Of float training.")
WEIGHTS = flags.DEFINE_string("weights", None, "A .weights.h5 file that caches the float model.")
FINE_TUNING_RATE = 3e-4


def main(_: list[str]) -> None:
    data = mnist_format(DATA.value)
    images, labels = data.test
    keras.utils.set_random_seed(0)
    model = mobilenet(keras, images.shape[1:], 10)
    if WEIGHTS.value and Path(WEIGHTS.value).exists():
        model.load_weights(WEIGHTS.value)
    else:
        train(keras, model, data.train, EPOCHS.value, 5e-3)
        if WEIGHTS.value:
            model.save_weights(WEIGHTS.value)

    outputs = {"float": model.predict(images, verbose=0)}
    quantized = qat.quantize_model(model)
    for name, one in {"float, one more epoch": model, "qat, one epoch": quantized}.items():
        keras.utils.set_random_seed(1)
        train(keras, one, data.train, 1, FINE_TUNING_RATE)
        outputs[name] = one.predict(images, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        qat.export(quantized, Path(folder, "model.tflite"))
        content = Path(folder, "model.tflite").read_bytes()
    exported = outputs[".tflite"] = predict(content, [images])[0]

    for name, logits in outputs.items():
        print(f"{name}: {np.mean(logits.argmax(1) == labels):.2%}")
    trained = outputs["qat, one epoch"]
    print(
        f"same class as the trained model: {np.mean(exported.argmax(1) == trained.argmax(1)):.2%}"
    )
    print(f"identical logits: {np.mean(exported == trained):.3%}")
    tensors = Interpreter(model_content=content).get_tensor_details()
    print("float tensors:", [tensor["name"] for tensor in tensors if tensor["dtype"] == np.float32])


if __name__ == "__main__":
    app.run(main)
