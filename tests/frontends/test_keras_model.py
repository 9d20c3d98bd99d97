import copy
import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import calibrated, fit, images, network, ranges, small_net


def test_wrong_models_are_refused(keras):
    quantized = qat.quantize_model(small_net(keras))
    for model, message in [
        (quantized, "already quantized"),
        (keras.Sequential([keras.Input([12, 12, 3]), quantized]), "already quantized"),
        (network(keras, lambda layers, x: layers.MaxPool2D()(x)), "nothing to quantize"),
        (keras.Sequential([keras.layers.Dense(1)]), "inputs="),
        ("model.keras", "expected a Keras model"),
    ]:
        with pytest.raises(qat.QatError, match=message):
            qat.quantize_model(model)
    with pytest.raises(qat.QatError, match="not quantized"):
        qat.plan(small_net(keras))


def test_a_model_that_keras_cannot_copy_is_quantized_in_place(keras):
    class Odd(keras.layers.Layer):
        def __init__(self, secret):
            super().__init__()

        def get_config(self):
            return {}

        def call(self, x):
            return x

    model = network(keras, lambda layers, x: layers.Conv2D(2, 1)(Odd(object())(x)))
    floats = model.predict(images(), verbose=0)
    with pytest.raises(qat.QatError, match="in_place=True"):
        qat.quantize_model(model)
    assert calibrated(model, in_place=True) is model
    assert 0 < np.abs(model.predict(images(), verbose=0) - floats).mean() < 0.05


def test_a_saved_model_resumes_with_its_options_ranges_and_counter(keras, tmp_path):
    rules = [qat.Rule("head", weight_bits=3)]
    model = qat.quantize_model(small_net(keras), delay=2, activation_bits=6, rules=rules)
    fit(model, images(), steps=3, optimizer="adam")
    model.save(tmp_path / "m.keras")
    loaded = qat.load_model(tmp_path / "m.keras")
    assert str(qat.plan(loaded)) == str(qat.plan(model))
    np.testing.assert_equal(ranges(loaded), ranges(model))
    np.testing.assert_array_equal(loaded(images()), model(images()))
    fit(loaded, images())
    assert int(loaded.qat_step) == int(loaded.optimizer.iterations) == 4


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_weights_restore_into_the_model_built_again(keras, tmp_path, kind):
    model, again = calibrated(small_net(keras)), qat.quantize_model(small_net(keras))
    if kind == "weights":
        model.save_weights(str(tmp_path / "m.weights.h5"))
        again.load_weights(str(tmp_path / "m.weights.h5"))
    else:
        path = tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(model=again).read(path).assert_consumed()
    np.testing.assert_array_equal(again(images()), model(images()))


def test_files_that_cannot_be_loaded(keras, tmp_path):
    small_net(keras).save(tmp_path / "float.keras")
    qat.quantize_model(small_net(keras)).save(tmp_path / "m.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "m.keras").read_bytes()[:999])
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        assert config["config"]["qat_format_version"] == 1
        config["config"]["qat_format_version"] = 2
        new.writestr("config.json", json.dumps(config))
    for name, message in {
        "float": "float model",
        "cut": "cannot read",
        "none": "cannot read",
        "new": "upgrade qat",
    }.items():
        with pytest.raises(qat.QatError, match=message):
            qat.load_model(tmp_path / f"{name}.keras")


def test_adapted_layers_keep_their_state_in_the_copy(keras):
    x, words = 100 + 50 * images(shape=[6]), np.array([[7], [40], [7], [3]])
    norm, lookup = keras.layers.Normalization(), keras.layers.IntegerLookup(output_mode="one_hot")
    norm.adapt(x)
    lookup.adapt(words)
    for first, data in ((norm, x), (lookup, words)):
        source = keras.Input(data.shape[1:], dtype=data.dtype.name)
        model = keras.Model(source, keras.layers.Dense(3)(first(source)))
        np.testing.assert_allclose(qat.quantize_model(model, delay=9)(data), model(data), atol=1e-5)


def test_a_copy_that_would_differ_is_refused(keras):
    class Scale(keras.layers.Layer):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

        def get_config(self):
            return {}

        def call(self, x):
            return x * self.factor

    with pytest.raises(qat.QatError, match=r"computes something else.*in_place=True"):
        qat.quantize_model(network(keras, lambda layers, x: layers.Dense(2)(Scale(3.0)(x))))


def test_a_regularizer_that_was_added_later_is_never_lost(keras):
    model = small_net(keras)
    head = model.get_layer("head")
    if keras.__name__ == "keras":
        head.kernel.regularizer = keras.regularizers.L2()
        assert len(qat.quantize_model(model).losses) == 1
    else:
        head.add_loss(lambda: tf.reduce_sum(head.kernel**2))
        with pytest.raises(qat.QatError, match="in_place=True"):
            qat.quantize_model(model)


def test_deepcopy(keras):
    model = calibrated(small_net(keras))
    np.testing.assert_array_equal(copy.deepcopy(model)(images()), model(images()))


def subclassed(keras, bypass):
    class Custom(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.conv = keras.layers.Conv2D(2, 3)

        def call(self, x):
            return self.conv(x)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                y = self.conv(data[0]) if bypass else self(data[0], training=True)
            gradients = tape.gradient(y, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"loss": tf.reduce_mean(y)}

    model = Custom()
    model(images())
    return qat.quantize_model(model, inputs=images())


def test_a_custom_train_step_is_quantized_or_refused(keras):
    model = subclassed(keras, bypass=False)
    fit(model, images(), steps=2)
    assert int(model.qat_step) == 2
    with pytest.raises(Exception, match="would train in float"):
        fit(subclassed(keras, bypass=True), images())


@pytest.mark.parametrize("mode", ["jit_compile", "run_eagerly", "all functions eagerly"])
def test_ways_of_running(keras, mode):
    model = qat.quantize_model(small_net(keras))
    model.compile("sgd", "mse", **({} if " " in mode else {mode: True}))
    tf.config.run_functions_eagerly(" " in mode)
    try:
        fit(model, images(), steps=2)
        qat.calibrate(model, images())
        predicted = model.predict(images(), verbose=0)
    finally:
        tf.config.run_functions_eagerly(False)
    assert int(model.qat_step) == 2
    assert np.mean(predicted == model(images()).numpy()) > 0.99


def test_a_saved_model_has_stock_ops_only(keras, tmp_path):
    model = calibrated(small_net(keras))
    model.export(str(tmp_path))
    assert b"QatLayer" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.serve(images()), model(images()))
