import numpy as np
import pytest
import tensorflow as tf

import qat
from qat.tuning.least_error import narrowed
from tests.frontends.tf1 import Model
from tests.helpers import calibrated, fit, images, network, ranges
from tests.kernels.cases import relative_error

X = images(512, [16])


def linear(keras):
    return network(keras, lambda L, x: L.Dense(16, name="dense")(x), [16])


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_a_learned_range_finds_the_least_error_whatever_the_loss_scale(keras, backend):
    model, found = linear(keras), []
    target = model(X).numpy()
    for scale in (1.0, 2.0**20)[: 1 + (backend == "auto")]:
        quantized = qat.quantize_model(model, activation_bits=3, backend=backend)
        quantized.compile(keras.optimizers.SGD(0.0, weight_decay=0.5), "mse", loss_weights=[scale])
        fit(quantized, X, target, steps=120)
        found.append(ranges(quantized)["dense/kernel/output"][:2])
    np.testing.assert_array_equal(found[0], found[-1])
    averaged = qat.quantize_model(model, activation_bits=3, learn_ranges=False)
    fit(averaged, X, target, 3, keras.optimizers.SGD(0.0))
    assert np.ptp(found[0]) < 0.7 * np.ptp(ranges(averaged)["dense/kernel/output"][:2])
    assert relative_error(quantized(X), target) < 0.9 * relative_error(averaged(X), target)


def test_a_tf1_graph_learns_its_ranges_after_the_delay():
    model = Model(clones=["clone_0", "clone_1"])
    qat.create_training_graph(model.graph, activation_bits=3, quant_delay=2)
    with model.graph.as_default():
        step = tf.compat.v1.train.GradientDescentOptimizer(0.0).minimize(model.loss)
        state = next(v for v in tf.compat.v1.global_variables() if "stem/weights/relu" in v.name)
    with model.session() as session:
        seen = [(session.run(step, model.feed()), session.run(state))[1] for _ in range(4)]
    assert seen[0][1] == seen[1][1]
    assert seen[2][0] == 0
    assert abs(seen[2][1] / seen[1][1] - 1) == pytest.approx(0.1, abs=1e-4)


def test_the_least_error_range_of_a_gaussian():
    """The best uniform grid of 16 levels has a step of 0.335."""
    values = np.random.default_rng(0).normal(size=10**5)
    assert np.ptp(narrowed(values, values.min(), values.max(), 4)) / 15 == pytest.approx(
        0.335, 0.06
    )


def test_calibration_and_clipping_pay_at_narrow_widths(keras):
    model = network(keras, lambda L, x: L.Dense(16, kernel_initializer="random_normal")(x), [256])
    x = images(256, [256])
    # Grids over the whole range give 0.39 and 0.8. The least possible are 0.27 and 0.44.
    assert relative_error(calibrated(model, x, activation_bits=3)(x), model(x)) < 0.29
    assert relative_error(calibrated(model, x, weight_bits=2)(x), model(x)) < 0.48
    np.testing.assert_allclose(calibrated(model, x, weight_bits=2, delay=1)(x), model(x), atol=1e-5)


@pytest.mark.parametrize(("momentum", "rate"), [(0.99, 0.1), (0.5, 0.5)])
def test_moving_statistics_keep_up_at_narrow_widths(keras, momentum, rate):
    model = network(keras, lambda L, x: L.BatchNormalization(momentum=momentum)(L.Conv2D(4, 1)(x)))
    quantized = calibrated(model, x := images() + 1, weight_bits=7)
    fit(quantized, x, model(x), optimizer=keras.optimizers.SGD(0.0))
    before, batch = model.layers[2].moving_mean.numpy(), model.layers[1](x).numpy().mean((0, 1, 2))
    moved = quantized.layers[2].moving_mean.numpy() - before
    np.testing.assert_allclose(moved, rate * (batch - before), atol=0.02 * rate)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_teacher_adds_its_divergence_to_the_loss(keras, activation):
    logits = network(keras, lambda L, x: L.Dense(5)(x), [16])
    model = keras.Model(logits.input, keras.layers.Activation(activation)(logits.output))
    student = calibrated(model, X, teacher=model)
    student.layers[1].kernel.assign(0.5 * student.layers[1].kernel)
    outputs = student(X, training=True).numpy()
    ours = tf.nn.softmax((np.log(outputs) if activation else outputs) / 2).numpy()
    theirs = tf.nn.softmax(logits(X) / 2).numpy()
    expected = 4 * np.mean(np.sum(theirs * np.log(theirs / ours), 1))
    assert float(sum(student.losses)) == pytest.approx(expected, 1e-3)
    before = model.get_weights()
    first = fit(student, X, optimizer=keras.optimizers.Adam(0.01), loss=lambda y, p: 0 * p[:, 0])
    assert first == pytest.approx(expected, 1e-3)
    assert fit(student, X, steps=60) < first / 3
    np.testing.assert_equal(model.get_weights(), before)


def test_ranges_are_learned_in_an_eager_loop(keras):
    model = calibrated(linear(keras), X, activation_bits=3)
    before = ranges(model)["dense/kernel/output"]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X, training=True) ** 2)
    tape.gradient(loss, model.trainable_weights)
    moved = ranges(model)["dense/kernel/output"][:2] - before[:2]
    np.testing.assert_allclose(moved, [0.1 * np.ptp(before[:2]), -0.1 * np.ptp(before[:2])], 1e-5)
