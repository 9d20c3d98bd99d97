import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import (
    calibrated,
    executed_ops,
    fit,
    images,
    labels,
    network,
    ranges,
    small_net,
)

BACKENDS = pytest.mark.parametrize("backend", ["auto", "portable"])


def gradients(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True))) + sum(model.losses)
    return tape.gradient(loss, model.trainable_weights)


def without_dropout(model):
    model.layers[-2].rate = 0.0
    return model


@BACKENDS
def test_fit_learns_and_leaves_the_float_model_alone(keras, backend):
    model, x = small_net(keras, "softmax"), images(256)
    before = model.get_weights()
    quantized = qat.quantize_model(model, backend=backend)
    fit(
        quantized, x, labels(x), 150, keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy"
    )
    assert (quantized.predict(x, verbose=0).argmax(1) == labels(x)).mean() > 0.8
    assert int(quantized.qat_step) == 150
    np.testing.assert_equal(model.get_weights(), before)
    assert type(model).__name__ == "Functional"


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("native", {"QatLayer": 4}),
        ("portable", {"Conv2D": 2, "DepthwiseConv2dNative": 1, "MatMul": 1}),
    ],
)
@pytest.mark.parametrize("options", [{}, {"delay": 5, "freeze_bn_delay": 9, "per_channel": False}])
def test_one_forward_convolution_runs_for_each_in_the_float_model(
    keras, backend, expected, options, native_ops
):
    model = small_net(keras)
    model.get_layer("stem").activity_regularizer = keras.regularizers.L2()  # Reads inside a layer.
    model = qat.quantize_model(model, backend=backend, **options)
    ops = executed_ops(tf.function(lambda x: (model(x, training=True), model.losses)), images())
    found = {op.replace("_MklNative", "").replace("_Mkl", ""): count for op, count in ops.items()}
    assert {
        op: n for op, n in found.items() if any(s in op for s in ("Conv", "MatMul", "QatLayer"))
    } == expected


@BACKENDS
def test_during_the_delay_training_is_the_float_models(keras, backend):
    model, x = without_dropout(small_net(keras)), images()
    quantized = qat.quantize_model(model, delay=3, backend=backend, gradient_dtype="float32")
    np.testing.assert_allclose(quantized(x), model(x), atol=1e-5)
    assert fit(quantized, x, steps=2) == pytest.approx(fit(model, x, steps=2), rel=1e-5)
    for ours, theirs in zip(quantized.layers, model.layers, strict=True):
        for pair in zip(ours.get_weights(), theirs.get_weights(), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5)
    assert all(state[2] == 2 for state in ranges(quantized).values())
    np.testing.assert_allclose(quantized(x), model(x), atol=1e-5)

    fit(quantized, x)
    step = np.ptp(ranges(quantized)["dense/kernel/output"][:2]) / 255
    np.testing.assert_allclose(quantized(x) / step, np.rint(quantized(x) / step), atol=1e-3)


def test_ranges_are_right_after_the_first_batch(keras):
    model, x = small_net(keras), 100 * images()
    quantized = qat.quantize_model(model)
    fit(quantized, x)
    np.testing.assert_allclose(ranges(quantized)["conv2d/kernel/input"][:2], [x.min(), x.max()])


def test_only_a_backward_pass_in_training_counts_as_a_step(keras):
    model, x = calibrated(small_net(keras)), tf.constant(images(seed=1))
    before = ranges(model)
    model(x, training=True)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    assert np.any(tape.gradient(y, x))
    np.testing.assert_equal(ranges(model), before)
    for step, function in enumerate((gradients, tf.function(gradients)), 1):
        assert all(gradient is not None for gradient in function(model, x))
        assert int(model.qat_step) == step


@BACKENDS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_batch_reaches_the_loss_and_not_the_ranges(keras, backend, value):
    model, x = calibrated(small_net(keras), backend=backend), images()
    before = ranges(model)
    x[3, 2, 1, 0] = value
    assert np.isnan(fit(model, x))
    np.testing.assert_equal(ranges(model), before)


@pytest.mark.parametrize("first", [True, False])
def test_a_wild_outlier_does_not_ruin_the_ranges(keras, first):
    model, x = without_dropout(small_net(keras)), images()
    clean, hit = qat.quantize_model(model), qat.quantize_model(model)
    wild = x.copy()
    wild[0, 0, 0] = 1e8
    fit(hit, x, steps=1, optimizer=keras.optimizers.SGD(0.0)) if not first else None
    fit(hit, wild, optimizer=keras.optimizers.SGD(0.0))
    fit(hit, x, steps=40)
    fit(clean, x, steps=2, optimizer=keras.optimizers.SGD(0.0))
    for key, state in ranges(hit).items():
        assert np.ptp(state[:2]) == pytest.approx(np.ptp(ranges(clean)[key][:2]), rel=0.25), key


@BACKENDS
def test_frozen_batch_norm_keeps_its_statistics_and_equals_inference(keras, backend):
    model, x = (
        calibrated(without_dropout(small_net(keras)), freeze_bn_delay=2, backend=backend),
        images(),
    )
    norm = model.get_layer("stem_bn")
    history = []
    for _ in range(3):
        fit(model, x)
        history.append(norm.get_weights())
    assert not np.array_equal(history[0][2], history[1][2])
    np.testing.assert_equal(history[1][2:], history[2][2:])
    assert not np.array_equal(history[1][0], history[2][0])
    np.testing.assert_array_equal(model(x, training=True), model(x))


def test_frozen_layers_regularizers_and_constraints_carry_over(keras):
    def body(layers, x):
        x = layers.BatchNormalization(trainable=False)(layers.Conv2D(4, 3, trainable=False)(x))
        x = layers.Conv2D(4, 1, activity_regularizer="l2", kernel_regularizer="l1")(x)
        return layers.Dense(1, kernel_constraint="non_neg")(layers.ReLU()(x))

    model, x = network(keras, body), images()
    quantized = calibrated(model)
    for function in (gradients, tf.function(gradients)):
        for ours, theirs in zip(function(quantized, x), gradients(model, x), strict=True):
            assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)
    fit(quantized, x, np.ones([64, 10, 10, 1]))
    for index in (1, 2):
        np.testing.assert_equal(
            quantized.layers[index].get_weights(), model.layers[index].get_weights()
        )
    assert quantized.layers[-1].get_weights()[0].min() >= 0


@pytest.mark.parametrize("ending", ["softmax", "Softmax", "sigmoid"])
def test_probabilities_train_as_logits_do(keras, ending):
    def body(layers, x):
        x = layers.Dense(1000, kernel_initializer=keras.initializers.RandomNormal(0, 2, seed=1))(x)
        return layers.Softmax()(x) if ending == "Softmax" else layers.Activation(ending)(x)

    model, x = network(keras, body, [8]), images(shape=[8])
    y = np.eye(1000, dtype=np.float32)[:64]
    loss = (
        keras.losses.BinaryCrossentropy
        if ending == "sigmoid"
        else keras.losses.CategoricalCrossentropy
    )
    logits = calibrated(keras.Model(model.input, model.layers[1].output), x)
    probabilities = calibrated(model, x)
    expected = fit(logits, x, y, 3, loss=loss(from_logits=True))
    assert fit(probabilities, x, y, 3, loss=loss()) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(probabilities.layers[1].kernel, logits.layers[1].kernel, atol=1e-5)


def test_a_relu_behind_dropout_gets_its_range_from_training(keras):
    def body(layers, x):
        return layers.Dense(1)(layers.ReLU()(layers.Dropout(0.5)(layers.Dense(16)(x))))

    model, x = network(keras, body, [8]), images(shape=[8])
    quantized = qat.quantize_model(model)
    fit(quantized, x, optimizer=keras.optimizers.SGD(0.0))
    np.testing.assert_allclose(quantized(x), model(x), atol=0.1)


def test_changing_batch_and_image_sizes(keras):
    def body(layers, x):
        x = layers.DepthwiseConv2D(3, padding="same", dilation_rate=2)(layers.Conv2D(4, 3, 2)(x))
        return layers.GlobalMaxPooling2D()(x)

    model = network(keras, body, (None, None, 3))
    quantized = calibrated(model)
    assert all(row.quantized for row in qat.plan(quantized))
    for x in (images(1, (9, 14, 3)), images(5, (13, 7, 3))):
        np.testing.assert_allclose(quantized.predict(x, verbose=0), model(x), atol=0.1)


def test_inference_without_ranges_is_an_error(keras):
    model = qat.quantize_model(small_net(keras))
    with pytest.raises(qat.QatError, match=r"qat\.calibrate"):
        model(images())
    with pytest.raises(Exception, match=r"qat\.calibrate"):
        model.predict(images(), verbose=0)


def in_a_row(*names, **options):
    def body(layers, x):
        made = {
            "conv": lambda: layers.Conv2D(4, 3, activation=options.get("activation")),
            "norm": lambda: layers.BatchNormalization(momentum=0.5, **options.get("norm", {})),
            "dropout": lambda: layers.Dropout(0.05),
            "noise": lambda: layers.GaussianNoise(0.01),
            "pool": layers.GlobalAveragePooling2D,
        }
        for name in names:
            x = made[name]()(x)
        return x

    return body


@pytest.mark.parametrize(
    "body",
    [
        in_a_row("conv", "norm", "conv", "pool", activation="relu"),
        in_a_row("norm", "conv", "pool"),
        in_a_row("conv", "dropout", "norm", "conv", "pool", "norm"),
        in_a_row("conv", "noise", "pool"),
        in_a_row("conv", "norm", "conv", "pool", norm={"synchronized": True}),
    ],
    ids=["norm after relu", "norm first", "norm after dropout", "noise", "synchronized"],
)
def test_training_observes_every_range_that_inference_needs(keras, body):
    model = network(keras, body)
    quantized = qat.quantize_model(model)
    for one in (model, quantized):
        fit(one, images(), steps=12, optimizer=keras.optimizers.SGD(0.0))
    expected = model(images())
    assert np.linalg.norm(quantized(images()) - expected) < 0.15 * np.linalg.norm(expected)


def test_a_lone_batch_norm_can_be_unfrozen_later(keras):
    model = network(
        keras, in_a_row("conv", "norm", "pool", activation="relu", norm={"trainable": False})
    )
    quantized = calibrated(model)
    quantized.layers[2].trainable = True
    fit(quantized, images())
    assert not np.array_equal(quantized.layers[2].moving_mean, model.layers[2].moving_mean)


def test_a_layer_that_only_inference_has_stays_float(keras):
    class Odd(keras.layers.Layer):
        def call(self, x, training=False):
            return x if training else tf.reduce_mean(x, 1)

    model = network(keras, lambda layers, x: Odd(name="odd")(layers.Dense(2)(x)))
    assert list(qat.plan(qat.quantize_model(model)))[-1][:3] == ("odd", "mean", False)
    with pytest.raises(qat.QatError, match="in odd: training and inference"):
        qat.quantize_model(model, strict=True)


def test_an_array_inside_a_function(keras):
    model = calibrated(small_net(keras))
    np.testing.assert_array_equal(tf.function(lambda: model(images()))(), model(images()))


def test_a_persistent_tape(keras):
    model = calibrated(small_net(keras))
    with tf.GradientTape(persistent=True) as tape:
        y = model(images(), training=True)
    assert np.any(tape.gradient(y, model.trainable_weights)[0])


def test_second_order_gradients_are_right_or_refused(keras, native_ops):
    model = network(keras, lambda layers, x: layers.Dense(2)(layers.Dense(4)(x)), [5])
    data = images(shape=[5])
    x = tf.constant(data / 2)

    @tf.function
    def penalty_gradient(one):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = one(x) ** 2
            penalty = inner.gradient(y, x) ** 2
        return outer.gradient(penalty, one.trainable_weights)[0]

    expected = penalty_gradient(model)
    actual = penalty_gradient(calibrated(model, data, backend="portable"))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    with pytest.raises(Exception, match="backend='portable'"):
        penalty_gradient(calibrated(model, data))
