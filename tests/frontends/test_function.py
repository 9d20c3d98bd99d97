import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import ONLY_AT_THE_ENDS, float_operators, images, run_litert, small_net
from tests.kernels.cases import relative_error


class Net(tf.Module):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.kernel = tf.Variable(np.float32(rng.normal(0, 0.2, [3, 3, 3, 5])), name="kernel")
        self.head = tf.Variable(np.float32(rng.normal(0, 0.2, [5, 2])), name="head")

    @tf.function
    def features(self, x):
        return tf.nn.silu(tf.nn.conv2d(x, self.kernel, 2, "SAME"))

    @tf.function(input_signature=[tf.TensorSpec([None, 12, 12, 3])])
    def __call__(self, x):
        return tf.reduce_mean(self.features(x), [1, 2]) @ self.head


def made(kind, folder):
    net = Net()
    if kind == "function":
        return lambda x: net(x)
    if kind == "module":
        return net
    tf.saved_model.save(
        net, str(folder), options=tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    return tf.saved_model.load(str(folder))


@pytest.mark.parametrize("kind", ["function", "module", "saved model"])
def test_a_function_trains_exports_and_restores(kind, tmp_path):
    x = images()
    quantized = qat.quantize_function(made(kind, tmp_path / "saved"), x, strict=True)
    assert [row.op for row in qat.plan(quantized)] == ["conv", "swish", "mean", "dense"]
    assert len(quantized.trainable_variables) == 2
    losses = []
    for _ in range(4):
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean((quantized(x, training=True) - 1) ** 2))
        weights = quantized.trainable_variables
        for weight, gradient in zip(weights, tape.gradient(losses[-1], weights), strict=True):
            weight.assign_sub(0.02 * gradient)
    assert losses[-1] < losses[0]
    assert int(quantized.qat_step) == 4
    qat.export(quantized, tmp_path / "m.tflite")
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", x)[0], quantized(x))
    assert float_operators(tmp_path / "m.tflite") == ONLY_AT_THE_ENDS

    path = tf.train.Checkpoint(model=quantized).save(tmp_path / "checkpoint")
    again = qat.quantize_function(made(kind, tmp_path / "saved"), x)
    tf.train.Checkpoint(model=again).restore(path).assert_consumed()
    np.testing.assert_array_equal(again(x), quantized(x))


def test_the_signature_of_an_exported_keras_model(keras, tmp_path):
    model = small_net(keras)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    quantized = qat.quantize_function(loaded.serve, images(), strict=True)
    qat.calibrate(quantized, images())
    assert 0 < relative_error(quantized(images()), model(images())) < 0.05
