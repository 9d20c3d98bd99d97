import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import fit, images, ranges, run_litert, small_net
from tests.kernels.cases import relative_error

NOISE = images(shape=[4])


def gan_class(keras):
    layers = keras.layers

    class Gan(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            stack = [keras.Input([4]), layers.Dense(8, "relu"), layers.Dense(3)]
            self.generator = keras.Sequential(stack, name="generator")
            self.critic = keras.Sequential([keras.Input([3]), layers.Dense(1)], name="critic")

        def score(self, noise, shift):
            return self.critic(self.generator(noise) + shift)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                fake = self.critic(self.generator(data[0]))
                loss = tf.reduce_mean(fake - self.critic(2 * data[0][:, :3]))
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    return Gan


def test_a_step_that_calls_parts_is_quantized_through_entry_points(keras, tmp_path):
    gan = gan_class(keras)
    model = qat.quantize_model(gan(), entry_points=["generator", "critic"])
    fit(model, NOISE, steps=3)
    assert int(model.qat_step) == 3
    assert ranges(model)["sequential_1/dense/kernel/input"][2] == 6  # Both of the critic's calls.
    qat.export(model.generator, tmp_path / "m.tflite")
    generated = model.generator(NOISE)
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", NOISE)[0], generated)
    with pytest.raises(qat.QatError, match=r"pass one, as model\.generator"):
        qat.plan(model)
    model.built = True  # Keras saves only a built model.
    model.save(tmp_path / "m.keras")
    loaded = qat.load_model(tmp_path / "m.keras", {"Gan": gan})
    np.testing.assert_array_equal(loaded.generator(NOISE), generated)


def test_a_method_as_entry_point(keras, tmp_path):
    float_model, batch = gan_class(keras)(), (NOISE, NOISE[:, :3])
    model = qat.quantize_model(float_model, entry_points={"score": batch})
    qat.calibrate(model.score, [batch])
    assert 0 < relative_error(model.score(*batch), float_model.score(*batch)) < 0.1
    qat.export(model.score, tmp_path / "m.tflite")
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", *batch)[0], model.score(*batch))


def test_a_part_that_is_not_named_never_trains_in_float(keras):
    gan = gan_class(keras)
    with pytest.raises(Exception, match=r"critic/dense.* would train in float"):
        fit(qat.quantize_model(gan(), entry_points=["generator"]), NOISE)
    rules = [qat.Rule("^critic/", skip=True)]
    fit(qat.quantize_model(gan(), entry_points=["generator"], rules=rules), NOISE)
    with tf.GradientTape(), pytest.raises(qat.QatError, match="would train in float"):
        qat.quantize_model(small_net(keras)).get_layer("stem")(images())
    for wrong, message in (("generater", "no layer or method"), ("score", "does not know")):
        with pytest.raises(qat.QatError, match=message):
            qat.quantize_model(gan(), entry_points=[wrong])
