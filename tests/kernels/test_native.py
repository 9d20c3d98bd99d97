"""The native ops against the portable ones. test_dispatch.py reruns it per instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from qat.grid import Grid
from qat.kernels.formulas import FUNCTIONS, Centering, Curve, Mean, Product, UnitLength
from qat.kernels.interface import RELU, UNBOUNDED, Convolution, Window
from qat.kernels.native import Native
from qat.kernels.portable import Portable
from tests.kernels.cases import Case, assert_within_a_step, cases, grid, relative_error

pytestmark = pytest.mark.usefixtures("native_ops")
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}
SAME = Convolution(same_padding=True)
TRANSPOSED = Case(
    (2, 9, 7, 17),
    (3, 4, 17, 10),
    replace(SAME, strides=(2, 2), transposed=True),
    output_size=(17, 14),
)
LARGE = [
    Case((9, 57, 55, 16), (1, 1, 16, 96)),  # Tiled, with a short last tile.
    Case((9, 57, 55, 24), (1, 1, 24, 19), batch_norm="moving", weight_bits=7),
    Case((9, 57, 55, 16), (1, 1, 16, 32), active=False),
    Case((3, 57, 55, 40), (3, 3, 40, 1), replace(SAME, depthwise=True, strides=(2, 2))),
    Case((2, 33, 33, 24), (3, 3, 24, 1), replace(SAME, depthwise=True, dilations=(18, 18))),
    Case((3, 64, 64, 3), (7, 7, 3, 32), replace(SAME, strides=(2, 2)), bias=True),
    Case((2, 14, 14, 130), (3, 3, 130, 70), SAME),
    Case((2, 14, 14, 64), (3, 3, 4, 64), SAME, weight_bits=6),
    TRANSPOSED,
    replace(
        TRANSPOSED, convolution=Convolution(strides=(3, 1), transposed=True), output_size=(29, 10)
    ),
    Case((1, 700), (700, 1001), batch_norm="none", bias=True, bounds=UNBOUNDED),
]

UNTRUSTED = {
    "wide groups": Case((2, 3, 3, 2), (3, 3, 1, 192), SAME),
    "RegNet's groups": Case((2, 14, 14, 120), (3, 3, 24, 120), SAME),
    "deep groups": Case((2, 8, 3, 64), (2, 2, 32, 32)),
    "windows of padding": Case((2, 5, 5, 1), (2, 2, 1, 32), Convolution(paddings=(7, 7, 7, 7))),
    "one pixel": Case((9, 1, 1, 16), (3, 3, 16, 16), replace(SAME, strides=(2, 2))),
    "strided colours": Case((4, 14, 14, 3), (1, 1, 3, 64), Convolution(strides=(2, 2))),
    "grey stem": Case((2, 10, 16, 1), (5, 5, 1, 8), replace(SAME, strides=(2, 2))),
    "dilation": Case((2, 7, 32, 19), (3, 3, 19, 3), replace(SAME, dilations=(2, 2))),
}


def check_layer(case, tap=False):
    expected, expected_gradients = case.run(Portable(), tap=tap)
    for dtype, tolerance in TOLERANCES.items():
        results, gradients = case.run(Native(tf.as_dtype(dtype)), tap=tap)
        if case.active:
            assert_within_a_step(results["y"], expected["y"], results["step"])
        else:
            np.testing.assert_allclose(results["y"], expected["y"], atol=1e-4)
        for name in results.keys() & {"observed", "mean", "variance"}:
            np.testing.assert_allclose(results[name], expected[name], rtol=1e-4, atol=1e-5)
        for name, gradient in gradients.items():
            if gradient.size == 1 and dtype == "bfloat16":
                continue  # One sum can cancel to nearly 0, which has no relative error to speak of.
            assert relative_error(gradient, expected_gradients[name]) < tolerance, (name, dtype)


@given(cases())
def test_random_layers(case):
    check_layer(case)


@pytest.mark.parametrize("case", LARGE, ids=lambda case: str(case.kernel_shape))
def test_large_layers(case):
    check_layer(case)


@pytest.mark.parametrize("name", UNTRUSTED)
def test_shapes_that_onednn_gets_wrong_with_avx512(name):
    check_layer(UNTRUSTED[name])


@pytest.mark.parametrize(
    "case", [*LARGE[:4:3], LARGE[6], TRANSPOSED], ids=lambda c: str(c.kernel_shape)
)
def test_a_step_that_only_observes_keeps_its_input_as_codes(case):
    case = replace(case, active=False)
    expected, expected_gradients = case.run(Native(tf.bfloat16))
    results, gradients = case.run(Native(tf.bfloat16, compact=True))
    assert 0 < relative_error(gradients.pop("kernel"), expected_gradients.pop("kernel")) < 0.02
    np.testing.assert_equal((results, gradients), (expected, expected_gradients))


@pytest.mark.parametrize("case", LARGE[:4:3], ids=["pointwise", "depthwise"])
def test_gradient_flows_through_the_exposed_convolution(case):
    check_layer(case, tap=True)


@pytest.mark.parametrize("name", ["x", "kernel", "beta"])
@pytest.mark.parametrize("case", LARGE[:7:3], ids=["pointwise", "depthwise", "conv"])
def test_a_gradient_is_the_same_when_the_others_are_skipped(case, name):
    alone = case.run(Native(tf.bfloat16), only=name)[1][name]
    np.testing.assert_array_equal(alone, case.run(Native(tf.bfloat16))[1][name])


def check_op(op, arrays, exact, atol=1e-6):
    @tf.function(autograph=False)
    def run(backend, inputs):
        y = backend.dequantize(op(backend, *inputs))
        return y, tf.gradients(y, inputs, tf.random.stateless_normal(tf.shape(y), [3, 4]))

    arrays = [tf.constant(array, tf.float32) for array in arrays]
    expected, expected_gradients = run(Portable(), arrays)
    for dtype, tolerance in TOLERANCES.items():
        y, gradients = run(Native(tf.as_dtype(dtype)), arrays)
        np.testing.assert_allclose(y, expected, rtol=0, atol=0 if exact else atol)
        for pair in zip(gradients, expected_gradients, strict=True):
            assert relative_error(*pair) < tolerance


@settings(max_examples=10)
@given(st.integers(1, 70000), st.floats(0.1, 9), st.sampled_from([UNBOUNDED, RELU]), st.booleans())
def test_add(size, reach, bounds, active):
    def add(backend, a, b):
        a = backend.quantize(a, grid(-1, 3, active=active)).edge
        b = backend.quantize(b, grid(-reach, reach, 6, active)).edge
        return backend.add(a, b, grid(-2, 4, active=active), bounds).edge

    check_op(add, np.random.default_rng(size).normal(size=(2, size)), exact=active)


def rounded_inputs(backend, active, *inputs):
    return [
        backend.quantize(x, grid(-3, 4, active=active)).edge._replace(shape=x.shape) for x in inputs
    ]


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize(
    "curve", [*(Curve(*key) for key in FUNCTIONS), Curve("leaky_relu", 0.2)], ids=str
)
def test_tables(curve, active):
    def apply(backend, x):
        return backend.apply(
            curve, rounded_inputs(backend, active, x), grid(-0.3, 2, 7, active)
        ).edge

    check_op(apply, [2 * np.random.default_rng(0).normal(size=(3, 12347))], exact=active)


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("shape", [(3, 41, 43, 37), (2, 3, 1, 1100)])
def test_squeeze_and_excite(shape, active):
    def apply(backend, x, gains):
        x, gains = rounded_inputs(backend, active, x, gains)
        gated = backend.apply(Product(), [gains, x], grid(-2.1, 1.9, 4, active)).edge
        return backend.apply(
            Mean((1, 2), True), [gated._replace(shape=x.shape)], grid(-0.9, 0.8, 5, active)
        ).edge

    rng = np.random.default_rng(0)
    check_op(
        apply,
        [rng.normal(size=shape), rng.uniform(size=(shape[0], 1, 1, shape[3]))],
        exact=active,
        atol=1e-5,
    )


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("shape", [(3, 301, 37), (2, 9001), (5,)])
def test_the_parts_of_layer_norm(shape, active):
    def apply(backend, x):
        (x,) = rounded_inputs(backend, active, x)
        mean = backend.apply(Mean((len(shape) - 1,), True), [x], grid(-0.7, 0.9, 5, active)).edge
        mean = mean._replace(shape=tf.TensorShape([*shape[:-1], 1]))
        centered = backend.apply(Centering(), [x, mean], grid(-2.1, 1.9, 4, active)).edge
        centered = centered._replace(shape=x.shape)
        return backend.apply(UnitLength(0.1), [centered], grid(-0.31, 0.29, 5, active)).edge

    check_op(apply, [np.random.default_rng(0).normal(0.3, size=shape)], exact=active, atol=1e-5)


@given(
    st.builds(
        Window,
        st.tuples(st.integers(1, 4), st.integers(1, 4)),
        st.tuples(st.integers(1, 3), st.integers(1, 3)),
        st.booleans(),
        st.sampled_from([(0, 0, 0, 0), (1, 1, 1, 1), (0, 5, 2, 0)]),
    ),
    st.sampled_from([1, 8, 21]),
    st.booleans(),
)
def test_max_pool(window, channels, active):
    def pool(backend, x):
        return backend.max_pool(backend.quantize(x, grid(-3, 2, 4, active)).edge, window)

    check_op(pool, [np.random.default_rng(0).normal(size=(2, 9, 7, channels))], exact=True)


@pytest.mark.parametrize("backend", [Portable(), Native(tf.bfloat16)], ids=["portable", "native"])
@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["x", "kernel", "gamma"])
def test_a_value_that_is_not_finite_reaches_the_output(backend, active, value, name):
    case = Case((2, 5, 5, 3), (3, 3, 3, 8), batch_norm="moving", active=active)
    arrays = case.arrays()
    arrays[name].flat[-1] = value
    results, _ = case.run(backend, arrays)
    assert np.isnan(results["y"]).all()
    assert np.isnan(results["observed"]).all()


def test_empty_batch():
    results, gradients = Case((0, 5, 5, 3), (3, 3, 3, 8)).run(Native(tf.float32))
    assert results["y"].shape == (0, 3, 3, 8)
    assert not gradients["kernel"].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_shape": (2, 5, 5, 4)}, "does not fit"),
        ({"input_shape": (2, 5, 3)}, "does not fit"),
        ({"input_shape": (2, 2, 5, 3)}, "spans 3"),
        ({"input_shape": (2, 0, 5, 3)}, "no pixels"),
        ({"kernel_shape": (3, 3, 1, 8)}, "does not fit"),
        ({"kernel_shape": (3, 3, 8)}, "does not fit"),
        ({"weight_bits": 9}, "weight_bits"),
        ({"convolution": Convolution(strides=(0, 1))}, "strides"),
        ({"convolution": Convolution(dilations=(1,))}, "dilations"),
        ({"convolution": Convolution(paddings=(0, 0, -1, 0))}, "paddings"),
        ({"bounds": RELU._replace(low=1.0)}, "bounds"),
    ],
)
def test_wrong_shapes_and_attributes_raise(changes, message):
    case = replace(Case((2, 5, 5, 3), (3, 3, 3, 8)), **changes)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        case.run(Native(tf.float32))


@pytest.mark.parametrize("name", ["bias", "gamma", "beta", "moving_mean", "moving_variance"])
def test_a_vector_of_the_wrong_length_raises(name):
    case = Case((2, 5, 5, 3), (3, 3, 3, 8), bias=True)
    arrays = case.arrays()
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name} has shape"):
        case.run(Native(tf.float32), arrays | {name: arrays[name][1:]})


@pytest.mark.parametrize("bounds", [UNBOUNDED, RELU])
@pytest.mark.parametrize("backend", [Portable(), Native(tf.float32)], ids=["portable", "native"])
def test_the_gradient_of_a_learned_range(backend, bounds):
    x, dy = np.float32(np.random.default_rng(0).normal([[0], [0.2]], 1, (2, 50001)))
    target = grid(-1, 1.5, 3)

    @tf.function(autograph=False)
    def gradient(packed):
        y = backend.dequantize(backend.quantize(tf.constant(x), Grid(packed, True), bounds).edge)
        return tf.gradients(y, packed, tf.constant(dy))[0]

    scale, zero_point, top, _ = target.packed.numpy()
    steps = np.clip(x, *bounds) / scale
    code = np.rint(steps) + zero_point
    by_step = np.sum(dy * (np.rint(steps) - steps) * (code >= 0) * (code <= top)) / top
    expected = [dy[code < 0].sum() - by_step, dy[code > top].sum() + by_step, 0, 0]
    np.testing.assert_allclose(gradient(target.packed), expected, atol=0.2)
