"""Calibrates and exports timm's ResNet-18 on photographs, and compares it with the float model.

    pip install huggingface_hub safetensors
    python benchmarks/pretrained.py --photos DIR

Crops of every other photograph calibrate; crops of the rest are compared.
"""

import contextlib
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import qat
from qat.litert.export import exported
from qat.litert.running import predict
from qat.tuning.images import find_images

PHOTOS = flags.DEFINE_string("photos", None, "A folder of photographs.")
CROPS = flags.DEFINE_integer("crops", 500, "For calibrating, and as many for comparing.")
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def resnet18() -> keras.Model:
    weights, layers = (
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")),
        keras.layers,
    )

    def layer(x, conv: str, norm: str, stride: int = 1):
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        convolution = layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False, name=conv)
        normalization = layers.BatchNormalization(epsilon=1e-5)
        y = normalization(
            convolution(layers.ZeroPadding2D(len(kernel) // 2)(x) if len(kernel) > 1 else x)
        )
        convolution.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        normalization.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return y

    images = keras.Input((224, 224, 3))
    x = layers.MaxPool2D(3, 2)(
        layers.ZeroPadding2D(1)(layers.ReLU()(layer(images, "conv1", "bn1", 2)))
    )
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = layers.ReLU()(layer(x, f"{name}.conv1", f"{name}.bn1", stride))
            y = layer(y, f"{name}.conv2", f"{name}.bn2")
            if stride == 2:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = layers.ReLU()(x + y)
    head = layers.Dense(1000)
    model = keras.Model(images, head(layers.GlobalAveragePooling2D()(x)))
    head.set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    return model


def crops(paths: list[Path], count: int, size: int = 224) -> np.ndarray:
    """Squares of 60% to 100% of the shorter side, as uint8."""
    rng, photos, found = np.random.default_rng(0), [], []
    for path in paths:
        photos.append(Image.open(path).convert("RGB"))
        photos[-1].thumbnail((800, 800))
    for index in range(count):
        photo = photos[index % len(photos)]
        side = min(photo.size) * rng.uniform(0.6, 1)
        left, top = (rng.uniform(0, whole - side) for whole in photo.size)
        found.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    return np.stack(found)


def by_the_converter(model: keras.Model, calibration: np.ndarray) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in calibration)
    with contextlib.redirect_stdout(None):  # Keras lists every weight.
        return converter.convert()


def by_qat(model: keras.Model, calibration: np.ndarray) -> bytes:
    quantized = qat.quantize_model(model, strict=True)
    qat.calibrate(quantized, calibration)
    return exported(quantized.qat_program()).written.content


def row(name: str, actual: np.ndarray, expected: np.ndarray) -> str:
    same = actual.argmax(1) == expected.argmax(1)
    sure = keras.ops.softmax(expected).numpy().max(1) > 0.5
    centered = expected - expected.mean(1, keepdims=True)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(centered)
    return f"| {name} | {same.mean():.1%} | {same[sure].mean():.1%} of {sure.sum()} | {error:.2%} |"


def main(_: list[str]) -> None:
    paths, model = find_images(Path(PHOTOS.value)), resnet18()
    calibration, test = ((crops(paths[start::2], CROPS.value) - MEAN) / STD for start in (0, 1))
    expected = model.predict(test, verbose=0)
    print("| By | Same top class | Where float is over 50% sure | Logits' error | Seconds |")
    print("|---|---|---|---|---|")
    for name, quantize in (("qat", by_qat), ("Converter", by_the_converter)):
        start = time.perf_counter()
        content, seconds = quantize(model, calibration), time.perf_counter() - start
        print(f"{row(name, predict(content, [test])[0], expected)} {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    flags.mark_flag_as_required("photos")
    app.run(main)
