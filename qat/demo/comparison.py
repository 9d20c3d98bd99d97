"""Float against quantized against exported."""

import contextlib
import io
import math
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import qat
from qat.demo.datasets import Data
from qat.demo.network import BATCH_SIZE, mobilenet, train
from qat.kernels.choice import describe_backend
from qat.litert.running import predict

FLOAT_STEPS, FINE_TUNING_STEPS = 250, 100  # At least; both run whole epochs.


def compare(data: Data) -> str:
    keras.utils.set_random_seed(0)
    images, labels = data.test
    steps_per_epoch = math.ceil(len(data.train.labels) / BATCH_SIZE)
    model = mobilenet(keras, images.shape[1:], int(data.train.labels.max()) + 1)
    print(f"Training in float on {len(data.train.labels)} images...", file=sys.stderr)
    float_time = train(keras, model, data.train, math.ceil(FLOAT_STEPS / steps_per_epoch), 5e-3)

    print("Fine-tuning quantized...", file=sys.stderr)
    quantized = qat.quantize_model(model)
    epochs = math.ceil(FINE_TUNING_STEPS / steps_per_epoch)
    qat_time = train(keras, quantized, data.train, epochs, 3e-4)
    with tempfile.TemporaryDirectory() as folder:
        qat.export(quantized, Path(folder, "model.tflite"))
        content = Path(folder, "model.tflite").read_bytes()
    with contextlib.redirect_stdout(io.StringIO()):
        float_content = tf.lite.TFLiteConverter.from_keras_model(model).convert()

    floats, trained = (m.predict(images, verbose=0).argmax(1) for m in (model, quantized))
    exported = predict(content, [images])[0].argmax(1)
    rows = [
        ("float", floats, f"{1000 * float_time:.1f} ms", f"{len(float_content) / 1000:.0f} kB"),
        ("QAT", trained, f"{1000 * qat_time:.1f} ms", ""),
        ("LiteRT", exported, "", f"{len(content) / 1000:.0f} kB"),
    ]
    return "\n".join(
        [
            f"{'':8}{'accuracy':>9}{'step':>11}{'.tflite':>9}",
            *(f"{n:8}{np.mean(c == labels):9.2%}{step:>11}{size:>9}" for n, c, step, size in rows),
            f"LiteRT and the QAT model pick the same class for {np.mean(exported == trained):.2%} "
            f"of {len(labels)} test images.",
            f"Backend: {describe_backend()}",
        ]
    )
