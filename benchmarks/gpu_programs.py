"""Writes whole training steps as StableHLO, for gpu_time.py on a machine without TensorFlow.

    python benchmarks/gpu_programs.py --out DIR [--models MobileNetV2:128:224]

Each step is written at full size, and once more at a small size with the loss that TensorFlow gets.
No weights are stored: both sides draw them from gpu_inputs.py.
"""

import gzip
import json
import re
from collections import Counter
from pathlib import Path

import floor
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras as keras
import zoo
from absl import app, flags
from gpu_inputs import draw, recipe

import qat

OUT = flags.DEFINE_string("out", None, "A folder.", required=True)
MODELS = flags.DEFINE_list(
    "models", "MobileNetV2:128:224,ResNet50:128:224,SSDLite:32:300", "As NAME:BATCH:SIZE."
)
METHODS = flags.DEFINE_list("methods", "float32,mixed_bfloat16,tfmot,qat", "SSDLite has no tfmot.")
CHECK = flags.DEFINE_bool("check", True, "Also write the small step. It takes minutes to compile.")
SMALL_BATCH, SMALL_SIZE = 4, 64
CONVOLUTION = re.compile(
    r"stablehlo\.(?:convolution|dot_general).*: \(tensor<\S*x(\w+)>, .*-> tensor<\S*x(\w+)>"
)


def program(model: keras.Model, optimizer: object, batch: int, check: bool) -> dict:
    @tf.function(jit_compile=True, autograph=False)
    def step(images):
        with tf.GradientTape() as tape:
            outputs = tf.cast(model(images, training=True), tf.float32)
            logits = getattr(outputs, "_keras_logits", outputs)
            labels = tf.zeros(tf.shape(logits)[:-1], tf.int32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    spec = tf.TensorSpec([batch, *model.input_shape[1:]])
    text = step.experimental_get_compiler_ir(tf.zeros(spec.shape))(stage="stablehlo")
    # Those would be choices for one kind of device.
    assert "custom_call" not in text, re.findall(r"custom_call @(\w+)", text)[:3]
    concrete = step.get_concrete_function(spec)
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    captured = [by_handle.get(id(tensor), tensor) for tensor in concrete.captured_inputs]
    recipes = [{"shape": spec.shape.as_list(), "dtype": "float32", "mean": 0, "deviation": 1}]
    recipes += [recipe(value.numpy()) for value in captured]
    loss = None
    if check:
        images, *values = draw(recipes)
        for target, value in zip(captured, values, strict=True):
            if isinstance(target, tf.Variable):
                target.assign(value)
        loss = float(step(tf.constant(images)))
    return {"text": text, "inputs": recipes, "loss": loss}


def prepared(name: str, method: str, size: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(method if method == "mixed_bfloat16" else "float32")
    model = zoo.build(keras, name, size)
    if method == "tfmot":
        model = tfmot.quantization.keras.quantize_model(model)
    elif method == "qat":
        model = qat.quantize_model(model, in_place=True)
        for weight in model.qat_ranges.values():  # Batch norm keeps most tensors within this.
            weight.assign([-6, 6, 20, 0])
    return model


def main(_: list[str]) -> None:
    Path(OUT.value).mkdir(parents=True, exist_ok=True)
    for name, *sizes in (spec.split(":") for spec in MODELS.value):
        batch, size = map(int, sizes)
        for method in (m for m in METHODS.value if (name, m) != ("SSDLite", "tfmot")):
            written = {"model": name, "method": method, "batch": batch, "size": size}
            roles = [("timed", (batch, size)), ("check", (SMALL_BATCH, SMALL_SIZE))]
            for role, shape in roles[: 1 + CHECK.value]:
                model, optimizer = prepared(name, method, shape[1]), keras.optimizers.SGD(1e-3, 0.9)
                optimizer.build(model.trainable_weights)
                written[role] = program(model, optimizer, shape[0], check=role == "check")
            if method == "qat":
                written["least_bytes"] = floor.work(model, batch)[1]
            path = Path(OUT.value, f"{name}-{method}.json.gz")
            path.write_bytes(gzip.compress(json.dumps(written).encode()))
            types = Counter(map(" to ".join, CONVOLUTION.findall(written["timed"]["text"])))
            print(
                f"{path.name}: {path.stat().st_size / 1e3:.0f} kB, products {dict(types)}",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
