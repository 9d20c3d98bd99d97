"""Three small classifiers for Fashion-MNIST, and their float training."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras

import qat
from qat.demo.datasets import Split

BATCH, FLOAT_EPOCHS = 128, 6
layers = keras.layers
_BLOCKS = [(16, 1), (24, 2), (24, 1), (32, 1), (32, 1)]  # Channels and stride.


class HardSwish(layers.Layer):
    def call(self, x):
        return x * tf.nn.relu6(x + 3) * (1 / 6)


class HardSigmoid(layers.Layer):
    def call(self, x):
        return tf.nn.relu6(x + 3) * (1 / 6)


def _conv(x, channels, size=1, stride=1, activation=None):
    """Depthwise without `channels`."""
    shape = {"kernel_size": size, "strides": stride, "padding": "same", "use_bias": False}
    layer = layers.Conv2D(channels, **shape) if channels else layers.DepthwiseConv2D(**shape)
    x = layers.BatchNormalization()(layer(x))
    return activation()(x) if activation else x


def _relu6():
    return layers.ReLU(6.0)


def _inverted_residuals(x, version_3):
    x = _conv(x, 16, 3, 2, HardSwish if version_3 else _relu6)
    for index, (channels, stride) in enumerate(_BLOCKS):
        is_late = version_3 and index >= 2
        activation, width = HardSwish if is_late else _relu6, 4 * x.shape[-1]
        y = _conv(_conv(x, width, activation=activation), None, 3, stride, activation)
        if is_late:
            gate = layers.Conv2D(width // 4, 1, activation="relu")(
                layers.GlobalAveragePooling2D(keepdims=True)(y)
            )
            y = layers.Multiply()([y, HardSigmoid()(layers.Conv2D(width, 1)(gate))])
        y = _conv(y, channels)
        x = layers.Add()([x, y]) if y.shape[1:] == x.shape[1:] else y
    return _conv(x, 128, activation=HardSwish if version_3 else _relu6)


def _residuals(x):
    x = _conv(x, 16, 3, 2, layers.ReLU)
    for channels, stride in ((16, 1), (32, 2), (32, 1)):
        y = _conv(_conv(x, channels, 3, stride, layers.ReLU), channels, 3)
        x = layers.ReLU()(layers.Add()([_conv(x, channels, 1, stride) if stride > 1 else x, y]))
    return x


BODIES = {
    "MobileNetV2": lambda x: _inverted_residuals(x, False),
    "MobileNetV3": lambda x: _inverted_residuals(x, True),
    "ResNet": _residuals,
}


def batches(data: Split, steps: int, seed: int) -> tf.data.Dataset:
    rng = np.random.default_rng(seed)
    epochs = [
        rng.permutation(len(data.labels)) for _ in range(steps * BATCH // len(data.labels) + 1)
    ]
    order = np.concatenate(epochs)[: steps * BATCH].reshape(steps, BATCH)
    images, labels = map(tf.constant, data)
    return tf.data.Dataset.from_tensor_slices(order).map(
        lambda i: (tf.gather(images, i), tf.gather(labels, i))
    )


def compile_for(model: keras.Model, rate: float, steps: int) -> keras.Model:
    model.compile(
        keras.optimizers.legacy.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


def trained(name: str, data: Split, folder: Path) -> keras.Model:
    """The float model, from `folder` if it is there."""
    keras.utils.set_random_seed(0)
    image = keras.Input((28, 28, 1))
    model = keras.Model(
        image, layers.Dense(10)(layers.GlobalAveragePooling2D()(BODIES[name](image)))
    )
    if not (path := folder / f"{name}.weights.h5").exists():
        # A delay that never ends is float training, on the faster op.
        steps = FLOAT_EPOCHS * len(data.labels) // BATCH
        fast = compile_for(qat.quantize_model(model, delay=steps), 1e-2, steps)
        fast.fit(batches(data, steps, 0), verbose=0)
        qat.strip(fast).save_weights(path)
    model.load_weights(path)
    return model
