"""Shows how a step's memory grows with the batch, and that changing shapes do not make it grow.

python benchmarks/memory.py
"""

import functools
import resource

import numpy as np
from absl import app, flags
from interleave import Contender, race
from step_time import train

MODEL = flags.DEFINE_string("model", "MobileNetV2", "From zoo.py.")
BATCHES = flags.DEFINE_list("batches", "1,16,32", "At 224x224.")
SHAPES = flags.DEFINE_integer("shapes", 2000, "How many steps on changing shapes.")


def resident_mb() -> float:
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * resource.getpagesize() / 2**20


def changing_shapes(steps: int) -> None:
    import tensorflow as tf
    import tf_keras as keras
    import zoo

    import qat

    images = keras.Input((None, None, 3))
    model = qat.quantize_model(keras.Model(images, zoo.keyword_spotter(keras.layers, images)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    shapes = np.random.default_rng(0).integers([1, 16, 16, 3], [5, 64, 64, 4], (steps, 4), np.int32)
    data = tf.data.Dataset.from_tensor_slices(shapes).map(
        lambda s: (tf.random.normal([s[0], s[1], s[2], 3]), tf.zeros(s[:1], tf.int32))
    )
    seen = []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(resident_mb()))
    model.fit(data, verbose=0, callbacks=[watch])
    quarters = [f"{max(part):.0f}" for part in np.array_split(seen, 4)]
    print(f"\nPeak MB in each quarter of {steps} steps on changing shapes: {', '.join(quarters)}")


def main(_: list[str]) -> None:
    print("| Batch | MB added by float32 | By qat |\n|---|---|---|")
    for batch in BATCHES.value:
        spec = f"{MODEL.value}:{batch}:224"
        contenders = {
            m: Contender(functools.partial(train, spec, "fit", m)) for m in ("float32", "qat")
        }
        added = [f"{one.peak_mb - one.loaded_mb:.0f}" for one in race(contenders, 0).values()]
        print(f"| {batch} | {' | '.join(added)} |", flush=True)
    if SHAPES.value:
        changing_shapes(SHAPES.value)


if __name__ == "__main__":
    app.run(main)
