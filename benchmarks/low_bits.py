"""Accuracy at low widths on Fashion-MNIST: float, post-training quantization, tfmot and qat.

    python benchmarks/low_bits.py --work DIR [--steps 430] [--split validation]

The last 5,000 training images are the validation split, on which the defaults were chosen. Every
method fine-tunes the same float model on the same batches. For qat, the accuracy is its file's.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags

WORK = flags.DEFINE_string("work", None, "A folder for the float models.")
DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "MNIST-format files.")
NETS = flags.DEFINE_list("nets", "MobileNetV2,MobileNetV3,ResNet", "From small_nets.py.")
WIDTHS = flags.DEFINE_list("widths", "8/8,4/8,4/4,2/8", "Of weights and activations.")
METHODS = flags.DEFINE_list(
    "methods", "calibrated,tfmot,qat", "Also teacher, mixed and QAT_OPTIONS."
)
STEPS = flags.DEFINE_integer("steps", 100, "Of fine-tuning; 430 is one epoch.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Of the batches' order.")
SPLIT = flags.DEFINE_enum("split", "test", ["test", "validation"], "What is scored.")
FLOATS = ("float", "float, fine-tuned")
QAT_OPTIONS = {
    "qat": {},
    "averaged ranges": {"learn_ranges": False},
    "own momentum": {"hasten_batch_norm": False},
    "unpacked": {},
    "float32 gradients": {"gradient_dtype": "float32"},
}
RATE, TRAINING_IMAGES, CALIBRATION_IMAGES = 1e-3, 55000, 512


class Job(NamedTuple):
    net: str
    widths: str
    method: str
    settings: dict


def with_tfmot(model, weight_bits: int, activation_bits: int):
    """Its own scheme for these widths. It rounds the outputs of layers that it does not know."""
    import small_nets
    import tensorflow_model_optimization as tfmot
    from tensorflow_model_optimization.python.core.quantization.keras.experimental.default_n_bit import (  # noqa: E501
        default_n_bit_quantize_configs as configs,
    )

    theirs, keras = tfmot.quantization.keras, small_nets.keras
    unknown = (small_nets.HardSwish, small_nets.HardSigmoid, keras.layers.Multiply)

    class Output(configs.DefaultNBitOutputQuantizeConfig):
        def get_config(self):
            return {"num_bits_weight": weight_bits, "num_bits_activation": activation_bits}

    def marked(layer):
        config = Output(weight_bits, activation_bits) if isinstance(layer, unknown) else None
        return theirs.quantize_annotate_layer(layer, config)

    scheme = theirs.experimental.default_n_bit.DefaultNBitQuantizeScheme(
        False, weight_bits, activation_bits
    )
    with theirs.quantize_scope({one.__name__: one for one in (*unknown, Output)}):
        return theirs.quantize_apply(keras.models.clone_model(model, clone_function=marked), scheme)


def accuracies(job: Job) -> list[float]:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)  # There is a job for each core.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    import small_nets

    import qat
    from qat.demo.datasets import Split, mnist_format
    from qat.litert.export import exported
    from qat.litert.running import predict

    data, steps = mnist_format(job.settings["data"]), job.settings["steps"]
    train, held_out = (
        Split(*(x[part] for x in data.train))
        for part in (slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None))
    )
    images, labels = data.test if job.settings["split"] == "test" else held_out
    model = float_model = small_nets.trained(job.net, train, Path(job.settings["work"]))
    weight_bits, activation_bits = map(int, job.widths.split("/"))
    options = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    if job.method == "tfmot":
        model = with_tfmot(model, weight_bits, activation_bits)
    elif job.method not in FLOATS:
        options["teacher"] = float_model if job.method == "teacher" else None
        model = qat.quantize_model(model, **options, **QAT_OPTIONS.get(job.method, {}))
    if job.method == "mixed":
        qat.calibrate(model, train.images[:CALIBRATION_IMAGES])
        rules = qat.choose_widths(model, train.images, average_bits=weight_bits)
        model = qat.quantize_model(float_model, **options, rules=rules)
    start, found = small_nets.compile_for(model, RATE, steps).get_weights(), []
    for seed in range(1, 2 if job.method == FLOATS[0] else job.settings["seeds"] + 1):
        model.set_weights(start)
        for variable in model.optimizer.variables():
            variable.assign(tf.zeros_like(variable))
        if job.method == "calibrated":
            qat.calibrate(
                model, small_nets.batches(train, CALIBRATION_IMAGES // small_nets.BATCH, seed)
            )
        elif job.method != FLOATS[0]:
            model.fit(small_nets.batches(train, steps, seed), verbose=0)
        if job.method in (*FLOATS, "tfmot"):
            logits = model.predict(images, 250, verbose=0)
        else:
            file = exported(model.qat_program(), packed=False if job.method == "unpacked" else None)
            (logits,) = predict(file.written.content, [images])
        found.append(100 * np.mean(logits.argmax(1) == labels))
    return found


def main(_: list[str]) -> None:
    settings = {holder.name: holder.value for holder in (WORK, DATA, STEPS, SEEDS, SPLIT)}
    Path(WORK.value).mkdir(parents=True, exist_ok=True)
    untuned, tuned = ([Job(net, "8/8", m, settings) for net in NETS.value] for m in FLOATS)
    tuned *= SPLIT.value == "test"  # Ablations compare with each other.
    others = [
        Job(n, w, m, settings) for n in NETS.value for w in WIDTHS.value for m in METHODS.value
    ]
    print("| Net | Widths | Method | Accuracy, % | Lowest and highest |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for jobs in (untuned, tuned + others):  # The first ones train the float models.
            for (net, widths, method, _), found in zip(
                jobs, pool.map(accuracies, jobs), strict=True
            ):
                shown = "" if method in FLOATS else "W{}A{}".format(*widths.split("/"))
                print(
                    f"| {net} | {shown} | {method} | {np.mean(found):.2f} | {min(found):.2f}, "
                    f"{max(found):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    flags.mark_flag_as_required("work")
    app.run(main)
