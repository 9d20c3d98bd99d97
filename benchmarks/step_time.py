"""Times the steps of model.fit in float32, with tfmot and with qat, and their peak memory.

python benchmarks/step_time.py [--models MobileNetV2:16:224,ResNet50:8:224]
"""

import functools
import importlib

from absl import app, flags
from interleave import Clock, Contender, print_table, race

MODELS = flags.DEFINE_list(
    "models", "MobileNetV2:16:224,ResNet50:8:224", "Keras applications, as NAME:BATCH:SIZE."
)
METHODS = flags.DEFINE_list(
    "methods", "float32,float32+onednn,tfmot,qat", "Also: mixed_bfloat16, portable."
)
KERAS = flags.DEFINE_enum("keras", "tf_keras", ["tf_keras", "keras"], "tfmot needs tf_keras.")
TURNS = flags.DEFINE_integer("turns", 8, "How many turns each method gets.")


def train(package: str, model_spec: str, method: str, clock: Clock) -> None:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # Keras complains about the waiting callback.
    if method == "tfmot":
        import tensorflow_model_optimization as tfmot
    keras = importlib.import_module(package)
    import qat

    name, batch, size = model_spec.split(":")
    shape = (int(size), int(size), 3)
    if method == "mixed_bfloat16":
        keras.mixed_precision.set_global_policy(method)
    model = getattr(keras.applications, name)(weights=None, input_shape=shape)
    images = tf.random.uniform((int(batch), *shape), -1, 1)
    labels = tf.random.uniform([int(batch)], 0, 1000, tf.int32)

    clock.start()
    if method == "tfmot":
        model = tfmot.quantization.keras.quantize_model(model)
    elif method in ("qat", "portable"):
        model = qat.quantize_model(model, backend="auto" if method == "qat" else method)
    model.compile(keras.optimizers.SGD(1e-3, momentum=0.9), "sparse_categorical_crossentropy")

    class Tick(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            clock.tick()

    data = tf.data.Dataset.from_tensors((images, labels)).repeat()
    model.fit(data, steps_per_epoch=10**6, verbose=0, callbacks=[Tick()])


def main(_: list[str]) -> None:
    for model in MODELS.value:
        contenders = {
            method: Contender(
                functools.partial(train, KERAS.value, model, method),
                # TensorFlow turns oneDNN on by itself only on some CPUs.
                {"TF_ENABLE_ONEDNN_OPTS": "1"} if method.endswith("+onednn") else {},
            )
            for method in METHODS.value
        }
        print_table(model, race(contenders, TURNS.value))


if __name__ == "__main__":
    app.run(main)
