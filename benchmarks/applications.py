"""Quantizes, trains and exports one model of every family of Keras applications, beside tfmot.

python benchmarks/applications.py [--versions keras,tf_keras] [--families MobileNet,VGG16]
"""

import importlib
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from absl import app, flags

# The smallest of each family, with the side of its images.
FAMILIES = {
    "ConvNeXtTiny": 64,
    "DenseNet121": 64,
    "EfficientNetB0": 64,
    "EfficientNetV2B0": 64,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "NASNetMobile": 64,
    "RegNetY002": 64,
    "ResNet50": 64,
    "ResNet50V2": 64,
    "ResNetRS50": 64,
    "VGG16": 32,
    "Xception": 71,
}
MODELS = flags.DEFINE_list("families", list(FAMILIES), "Which of them.")
KERAS = flags.DEFINE_list("versions", ["tf_keras", "keras"], "Of Keras.")
PROCESSES = flags.DEFINE_integer("processes", 1, "How many models at once.")
BATCH = 16


def settle(model, images) -> None:
    """Random weights give a constant output until batch norm has the statistics of real inputs."""
    norms = [layer for layer in model._flatten_layers() if hasattr(layer, "moving_mean")]
    momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = 0.0
    model(images, training=True)
    for layer, momentum in zip(norms, momenta, strict=True):
        layer.momentum = momentum


def with_tfmot(model) -> str:
    import tensorflow_model_optimization as tfmot

    try:
        tfmot.quantization.keras.quantize_model(model)
    except Exception:
        return "refuses"
    return "accepts"


def row(package: str, name: str) -> str:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import numpy as np
    import tensorflow as tf
    from litert_files import float_operators

    import qat
    from qat.litert.export import exported
    from qat.litert.running import predict

    keras, size = importlib.import_module(package), FAMILIES[name]
    if not hasattr(keras.applications, name):
        return ""
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(size, size, 3), classes=10, classifier_activation=None
    )
    coarse = np.random.default_rng(0).uniform(0, 255, (BATCH, 4, 4, 3))
    images, labels = tf.image.resize(coarse, (size, size)).numpy(), np.arange(BATCH) % 10
    for layer in model.layers:  # At its initial 1e-6, layer scale would hide a block's errors.
        if type(layer).__name__ == "LayerScale":
            layer.gamma.assign(tf.fill(layer.gamma.shape, 0.3))
    settle(model, images)
    theirs = with_tfmot(model) if package == "tf_keras" else "refuses Keras 3"

    start = time.perf_counter()
    model = qat.quantize_model(model, in_place=True, strict=True)
    qat.calibrate(model, images)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-6), loss)
    history = model.fit(images, labels, batch_size=BATCH, verbose=0).history
    assert np.isfinite(history["loss"][0])
    assert int(model.qat_step) == 1
    (content, _), differences = exported(model.qat_program(), sample=[images[:4]])
    seconds = time.perf_counter() - start

    (outputs,) = predict(content, [images])
    distinct = len(np.unique(outputs, axis=0))
    assert distinct > BATCH // 2, f"only {distinct} distinct outputs"
    floats = float_operators(content) - Counter(QUANTIZE=1, DEQUANTIZE=1)
    share = sum(d.share * d.size for d in differences) / sum(d.size for d in differences)
    steps = max(d.steps for d in differences)
    return (
        f"| {name} | {package} | {len(differences)} | {dict(floats) or 'none'} | {steps:g} "
        f"| {share:.4%} | {seconds:.0f} | {theirs} |"
    )


def guarded(package: str, name: str) -> str:
    try:
        return row(package, name)
    except Exception as error:
        return f"| {name} | {package} | FAILED: {' '.join(str(error).split())[:400]} |"


def main(_: list[str]) -> None:
    print("| Model | Keras | Tensors | Float ops | Most steps off | Values off | Seconds | tfmot |")
    print("|---|---|---|---|---|---|---|---|")
    jobs = [(package, name) for name in MODELS.value for package in KERAS.value]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(PROCESSES.value, context, max_tasks_per_child=1) as pool:
        for line in filter(None, pool.map(guarded, *zip(*jobs, strict=True))):
            print(line, flush=True)


if __name__ == "__main__":
    app.run(main)
