"""Times what surrounds training: quantizing, calibrating, exporting and loading.

python benchmarks/tool_time.py [--models MobileNetV2,DenseNet121]
"""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from absl import app, flags

import qat

MODELS = flags.DEFINE_list("models", "MobileNetV2,DenseNet121", "Keras 3 applications.")
IMAGES = 64


def seconds(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def main(_: list[str]) -> None:
    images = np.random.default_rng(0).uniform(-1, 1, (IMAGES, 224, 224, 3)).astype(np.float32)
    print(f"| seconds | quantize_model | calibrate, {IMAGES} images | export | load_model |")
    print("|---|---|---|---|---|")
    for name in MODELS.value:
        model, quantizing = seconds(
            qat.quantize_model, getattr(keras.applications, name)(weights=None)
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model.keras"))
            calls = [
                (qat.calibrate, model, images),
                (qat.export, model, Path(folder, "model.tflite")),
                (qat.load_model, Path(folder, "model.keras")),
            ]
            times = [quantizing, *(seconds(*call)[1] for call in calls)]
        print(f"| {name} | {' | '.join(f'{one:.1f}' for one in times)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
