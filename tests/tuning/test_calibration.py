import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.helpers import calibrated, images, labels, network, ranges

X = images()
FORMS = {
    "float64": lambda: X.astype(np.float64),
    "tensor": lambda: tf.constant(X),
    "array and labels": lambda: (X, labels(X)),
    "list": lambda: [X[:32], X[32:]],
    "generator": lambda: ((X[i : i + 32], None) for i in (0, 32)),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices((X, labels(X))).batch(32),
    "with a bad batch": lambda: [X[:32], X[:32] * np.nan, X[32:]],
}


def conv(keras):
    return network(keras, lambda layers, x: layers.Conv2D(4, 3)(x))


@pytest.mark.parametrize("form", FORMS)
def test_a_range_covers_the_float_models_extremes(keras, form):
    model = conv(keras)
    y = model(X).numpy().reshape(2, -1)
    state = ranges(calibrated(model, FORMS[form]()))["conv2d/kernel/output"]
    np.testing.assert_allclose(state[:3], [y.min(), y.max(), 2], rtol=1e-5)


def test_several_inputs_by_position_or_by_name(keras):
    inputs = [keras.Input([2], name="b"), keras.Input([3], name="a")]
    model = keras.Model(inputs, [keras.layers.Dense(1)(x) for x in inputs])
    b, a = images(8, [2]), 10 * images(8, [3])
    for data in ([b, a], {"a": a, "b": b}, [((b, a), None)]):
        assert ranges(calibrated(model, data))["dense_1/kernel/input"][1] == a.max()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: [], "empty"),
        (lambda: X[:0], "empty"),
        (lambda: 3, "not int"),
        (lambda: "images/", "must hold an array"),
        (lambda: [X, X[:, :5]], r"shape \(64, 5, 12, 3\)"),
        (lambda: tf.data.Dataset.from_tensor_slices(X), "whole batches"),
        (lambda: tf.data.Dataset.from_tensors(X).repeat(), "steps="),
        (lambda: X * np.nan, "NaN"),
    ],
)
def test_bad_data_is_an_error_that_keeps_the_ranges(keras, data, message):
    model = calibrated(conv(keras))
    before = ranges(model)
    with pytest.raises(qat.QatError, match=message):
        qat.calibrate(model, data())
    np.testing.assert_equal(ranges(model), before)
