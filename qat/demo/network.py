"""A small MobileNetV2-style classifier, and how it is trained."""

import math
import statistics
import time
from typing import Any

import numpy as np

from qat.demo.datasets import Split

BATCH_SIZE = 64
_BLOCKS = [(16, 1), (24, 2), (24, 1), (32, 2), (32, 1)]  # Channels and stride.
_EXPANSION = 4


def mobilenet(keras: Any, shape: tuple[int, ...], classes: int) -> Any:
    """A stem and five inverted residual blocks. It ends in logits."""
    layers = keras.layers

    def normalised(layer: Any, x: Any, activate: bool = True) -> Any:
        x = layers.BatchNormalization(momentum=0.9)(layer(x))
        return layers.ReLU(6.0)(x) if activate else x

    image = keras.Input(shape)
    x = normalised(layers.Conv2D(16, 3, padding="same", use_bias=False), image)
    for channels, stride in _BLOCKS:
        y = normalised(layers.Conv2D(_EXPANSION * x.shape[-1], 1, use_bias=False), x)
        y = normalised(layers.DepthwiseConv2D(3, stride, "same", use_bias=False), y)
        y = normalised(layers.Conv2D(channels, 1, use_bias=False), y, activate=False)
        x = layers.Add()([x, y]) if stride == 1 else y
    x = normalised(layers.Conv2D(128, 1, use_bias=False), x)
    return keras.Model(image, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))


def train(keras: Any, model: Any, data: Split, epochs: int, learning_rate: float) -> float:
    """Adam with a cosine decay. Returns the median seconds per step."""
    steps = epochs * math.ceil(len(data.labels) / BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    times = [time.perf_counter()]

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            times.append(time.perf_counter())

    model.fit(*data, batch_size=BATCH_SIZE, epochs=epochs, verbose=0, callbacks=[Clock()])
    return statistics.median(np.diff(times))
