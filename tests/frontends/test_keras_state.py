"""Saving, resuming and stripping, for each way of writing a model."""

import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import calibrated, fit, images, network, ranges, small_net
from tests.kernels.cases import relative_error


def classes(keras):
    class Gate(keras.layers.Layer):
        def build(self, shape):
            self.mix = self.add_weight(name="mix", shape=(shape[-1], 4))

        def call(self, x):
            self.add_loss(1e-3 * tf.reduce_mean(x * x))
            return tf.tanh(x @ self.mix)

    class Subclassed(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.conv, self.norm = keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization()
            self.gate = Gate()

        def call(self, x, training=False):
            x = self.norm(self.conv(x["left"]) + self.conv(x["right"]), training=training)
            return self.gate(tf.reduce_mean(x, [1, 2]))

    return {"Gate": Gate, "Subclassed": Subclassed}


def build(keras, kind, custom):
    if kind == "subclassed":
        model, x = custom["Subclassed"](), {"left": images(), "right": images(seed=1)}
        model(x)
        return model, x
    stack = [keras.Input([12, 12, 3]), small_net(keras), custom["Gate"]()]
    return keras.Sequential(stack), images()


def layers_weights(model):
    return [weight for layer in model.layers for weight in layer.get_weights()]


def assert_same_state(actual, expected, x):
    np.testing.assert_equal(ranges(actual), ranges(expected))
    assert int(actual.qat_step) == int(expected.qat_step)
    np.testing.assert_array_equal(actual(x), expected(x))


@pytest.mark.parametrize("kind", ["nested", "subclassed"])
def test_every_format_round_trips(keras, kind, tmp_path):
    custom = classes(keras)

    def quantized(**options):
        model, x = build(keras, kind, custom)
        return qat.quantize_model(model, inputs=x, **{"weight_bits": 5, **options}), x

    model, x = quantized()
    fit(model, x, np.zeros([64, 4]), steps=2)
    model.save(tmp_path / "m.keras")
    assert_same_state(qat.load_model(tmp_path / "m.keras", custom), model, x)

    model.save_weights(weights := str(tmp_path / "m.weights.h5"))
    checkpoint = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
    other_width = quantized(weight_bits=4)[0]
    for restore in (
        lambda one: one.load_weights(weights),
        lambda one: tf.train.Checkpoint(model=one).restore(checkpoint).expect_partial(),
    ):
        restore(again := quantized()[0])
        assert_same_state(again, model, x)
        with pytest.raises(ValueError, match=r'trained with ."weight_bits": 5'):
            restore(other_width)

    flat = {f"x{i}": tf.constant(leaf) for i, leaf in enumerate(tf.nest.flatten(x))}
    serve = tf.function(lambda **xs: model(tf.nest.pack_sequence_as(x, tf.nest.flatten(xs))))
    tf.saved_model.save(model, str(tmp_path / "saved"), serve.get_concrete_function(**flat))
    assert b"QatLayer" not in (tmp_path / "saved/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert int(getattr(loaded, "qat.step")) == 2
    (served,) = loaded.signatures["serving_default"](**flat).values()
    np.testing.assert_array_equal(served, model(x))
    with pytest.raises(qat.QatError, match="legacy"):
        model.save(tmp_path / "m.h5")


@pytest.mark.parametrize("in_place", [False, True])
def test_strip_gives_a_plain_model_with_the_trained_weights(keras, in_place, tmp_path):
    float_model = small_net(keras)
    model = qat.quantize_model(float_model)
    fit(model, images(), steps=2)
    trained = layers_weights(model)
    plain = qat.strip(model, in_place=in_place)
    assert type(plain) is type(float_model)
    np.testing.assert_equal(plain.get_weights(), trained)
    float_model.set_weights(trained)
    np.testing.assert_array_equal(plain(images()), float_model(images()))
    fit(plain, images())
    plain.save(tmp_path / "m.keras")
    keras.models.load_model(tmp_path / "m.keras")
    qat.quantize_model(plain, weight_bits=4)


@pytest.mark.parametrize("name", ["f.weights.h5", "f.keras", "f.h5", "checkpoint"])
def test_float_weights_load_or_raise(keras, name, tmp_path):
    source, path = small_net(keras), str(tmp_path / name)
    source.set_weights([weight + 0.5 for weight in source.get_weights()])
    model = qat.quantize_model(small_net(keras))
    if name == "checkpoint":
        tf.train.Checkpoint(model=model).restore(tf.train.Checkpoint(model=source).save(path))
    else:
        (source.save_weights if "weights" in name else source.save)(path)
        if name == "f.h5":
            with pytest.raises(qat.QatError, match="load them into the float model"):
                model.load_weights(path)
            return
        model.load_weights(path)
    np.testing.assert_equal(layers_weights(model), source.get_weights())


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(keras, policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    try:
        float_model = small_net(keras)
        model = calibrated(float_model, strict=True)
        assert relative_error(model(images()), tf.cast(float_model(images()), tf.float32)) < 0.05
        assert np.isfinite(fit(model, images(), steps=2))
        qat.export(model, tmp_path / "m.tflite")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert float_model.get_layer("stem").dtype_policy.name == policy


def test_a_resumed_run_equals_an_unbroken_one(keras, tmp_path):
    def start():
        keras.utils.set_random_seed(0)
        body = lambda L, x: L.Dense(2)(L.ReLU()(L.BatchNormalization()(L.Conv2D(4, 3)(x))))  # noqa: E731
        model = qat.quantize_model(network(keras, body), delay=2, freeze_bn_delay=4)
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    def train(model, steps):
        for step in steps:
            fit(model, images(8, seed=step), np.zeros([8, 10, 10, 2]))
        return model

    unbroken, resumed = train(start(), range(6)), start()
    for steps in (range(1), range(1, 3), range(3, 6)):
        train(resumed, steps).save(tmp_path / "m.keras")
        resumed = qat.load_model(tmp_path / "m.keras")
    np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())


def test_the_tensorboard_callback_logs_ranges_and_clipping(keras, tmp_path):
    pytest.importorskip("tensorboard")
    model, x = calibrated(small_net(keras)), images()
    model.compile("sgd", "mse")
    callback = qat.tensorboard_callback(model, tmp_path, 3 * x[:8])
    model.fit(x, np.zeros([64, 4]), callbacks=[callback], verbose=0)
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    logged = {v.tag: tf.make_ndarray(v.tensor) for event in events for v in event.summary.value}
    low, high = ranges(model)["conv2d/kernel/input"][:2]
    assert (logged["qat_low/stem/input"], logged["qat_high/stem/input"]) == (low, high)
    outside = np.mean((3 * x[:8] < low) | (3 * x[:8] > high))
    assert logged["qat_clipped/stem/input"] == pytest.approx(outside, abs=0.01)
    assert len(logged) == 3 * len(model.qat_ranges)


def test_another_backend_is_refused(keras, monkeypatch):
    model = small_net(keras)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(qat.QatError, match="set KERAS_BACKEND=tensorflow"):
        qat.quantize_model(model)
