"""Graphs that resemble a pattern, or that differ between training and inference."""

import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import calibrated, fit, images, network
from tests.kernels.cases import relative_error
from tests.litert.patterns import apply, weighted

X = images(64, (6, 8))


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), tf.negative


def between_dense(function):
    return lambda L, x: L.Dense(3)(apply(L, function, L.Dense(8)(x)))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: tf.stop_gradient(tf.tanh(h)) + h,
        lambda h: h * tf.sigmoid(tf.stop_gradient(h)),
        lambda h: reversed_gradient(tf.tanh(h)),
        lambda h: reversed_gradient(h * tf.sigmoid(h)),
    ],
)
def test_a_changed_gradient_stays_changed(keras, function):
    def gradient(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights[0])

    model = network(keras, between_dense(function), X.shape[1:])
    expected = gradient(model)
    assert relative_error(gradient(qat.quantize_model(model, in_place=True)), expected) < 0.02


def positions(L, x):
    def encoded(h):
        places = tf.cast(tf.range(tf.shape(h)[1]), tf.float32)[:, None]
        return h + tf.sin(places * np.linspace(0.1, 1, 8, dtype=np.float32))

    return between_dense(encoded)(L, x)


MASK = np.float32([0, 0, 0, -1e9, 0, -1e9])[:, None]
BODIES = {
    "scale after dropout": lambda L, x: L.Dense(3)(
        L.Rescaling(8.0)(L.Dropout(0.02)(L.Dense(8)(x)))
    ),
    "scale on both sides of dropout": lambda L, x: L.Dense(3)(
        L.Rescaling(0.02)(L.Dropout(0.02)(L.LayerNormalization()(L.Dense(8)(x))))
    ),
    "noise before concat": lambda L, x: L.Dense(3)(
        L.Concatenate()([L.GaussianNoise(0.01)(L.Dense(4, "tanh")(x)), L.Dense(4)(x)])
    ),
    "rescaling before augmentation": lambda L, x: L.Conv2D(3, 1)(
        L.RandomFlip()(L.Rescaling(0.1)(L.Reshape((4, 4, 3))(x)))
    ),
    "masked batch norm": lambda L, x: L.Dense(3)(
        L.BatchNormalization(momentum=0.0)(L.Dense(8)(L.Masking()(x)))
    ),
    "logarithm": between_dense(lambda h: tf.math.log(tf.nn.softmax(3 * h) + 1e-8)),
    "root mean square": between_dense(
        lambda h: h * tf.math.rsqrt(tf.reduce_mean(h * h, -1, True) + 1e-6)
    ),
    "masked maximum": between_dense(lambda h: tf.reduce_max(h + MASK, 1)),
    "mask before scaling": between_dense(lambda h: tf.nn.softmax((h + MASK) / 2, 1)),
    "slope above 1": lambda L, x: L.Dense(3)(
        weighted(L, L.Dense(8)(x), [8], lambda h, w: tf.maximum(h, h * (w + 2)))
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_training_gives_inference_the_right_ranges(keras, name):
    model = network(keras, BODIES[name], X.shape[1:])
    expected = model(X, training=name == "masked batch norm")
    quantized = qat.quantize_model(model, in_place=True)
    fit(quantized, X, expected, 2, keras.optimizers.SGD(0.0))
    assert relative_error(quantized(X, training=False), expected) < 0.06


@pytest.mark.parametrize("kind", ["sines", "learned"])
def test_positions_at_any_length(keras, kind, tmp_path):
    def learned(L, x):
        return L.Dense(3)(weighted(L, L.Dense(8)(x), [6, 8], lambda h, w: h + w[: tf.shape(h)[1]]))

    model = network(keras, positions if kind == "sines" else learned, (None, 8))
    expected = model(X)
    quantized = qat.quantize_model(model, in_place=True)
    fit(quantized, X, expected, 2, keras.optimizers.SGD(0.0))
    assert relative_error(quantized(X[:, :1]), expected[:, :1]) < 0.05
    qat.export(quantized, tmp_path / "m.tflite", sample=X)


def test_attention_over_an_image_of_any_size(keras):
    def body(L, x):
        x = L.Conv2D(4, 3)(x)
        return L.MultiHeadAttention(2, 2)(x, x)

    model, x = network(keras, body, (None, None, 3)), images(8, (6, 6, 3))
    assert relative_error(calibrated(model, x)(x), model(x)) < 0.1


def test_only_pruned_zeros_are_kept_also_in_an_eager_loop(keras):
    model = network(
        keras, lambda L, x: L.Dense(8)(L.Dense(8, kernel_initializer="identity")(x)), [8]
    )
    kernel = model.layers[2].kernel
    kernel.assign(kernel * (np.random.default_rng(0).random([8, 8]) > 0.5))
    quantized = qat.quantize_model(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(quantized(X[:, 0], training=True) ** 2)
    first, second = tape.gradient(loss, [layer.kernel for layer in quantized.layers[1:]])
    assert np.all(first)
    np.testing.assert_array_equal(second == 0, kernel.numpy() == 0)
