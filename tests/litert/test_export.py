import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import qat
from qat.litert.operators import EMITTERS
from tests.helpers import (
    ONLY_AT_THE_ENDS,
    calibrated,
    fit,
    float_operators,
    images,
    network,
    read_litert,
    run_litert,
    small_net,
)
from tests.litert.patterns import BODIES, conv


def assert_equals_litert(model, x, path, share=0.999):
    qat.export(model, path)
    (actual,), expected = run_litert(path, x), model.predict(x, verbose=0)
    steps = np.diff(np.unique(expected))
    assert len(steps) >= 2
    assert np.abs(actual - expected).max() < 1.01 * steps.min()
    assert (actual == expected).mean() >= share


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(
    "options",
    [{}, {"per_channel": False}, {"weight_bits": 6}, {"weight_bits": 2, "activation_bits": 4}],
    ids=str,
)
def test_a_trained_network_equals_its_export(keras, backend, options, tmp_path):
    model = qat.quantize_model(small_net(keras), backend=backend, **options)
    fit(model, images(), steps=5)
    assert_equals_litert(model, 2 * images(256, seed=1), tmp_path / "m.tflite")


@pytest.mark.parametrize("per_channel", [True, False])
def test_constant_biases_and_dead_channels(keras, per_channel, tmp_path):
    model = network(keras, lambda L, x: L.BatchNormalization(name="bn")(conv(L, x, use_bias=False)))
    gamma = np.array([1, 0, 1e-10, -1, 1e-5, 0.1])
    model.get_layer("bn").set_weights([gamma, np.full(6, 0.7), np.zeros(6), np.ones(6)])
    quantized = calibrated(model, per_channel=per_channel)
    assert_equals_litert(quantized, images(), tmp_path / "m.tflite")
    np.testing.assert_allclose(
        run_litert(tmp_path / "m.tflite", images())[0][..., 1:3], 0.7, atol=0.03
    )


def test_the_files_integers_are_the_rounded_weights(keras, tmp_path):
    model = network(keras, lambda layers, x: layers.Dense(5)(x), [7])
    qat.export(calibrated(model, images(shape=[7]), weight_bits=5), tmp_path / "m.tflite")
    file = read_litert(tmp_path / "m.tflite")
    (tensor,) = (t for t in file.subgraphs[0].tensors if t.name.endswith(b"/kernel"))
    kernel = model.get_weights()[0].T
    scales = np.abs(kernel).max(1) / 15
    np.testing.assert_allclose(tensor.quantization.scale, scales, rtol=1e-6)
    codes = file.buffers[tensor.buffer].data.view(np.int8).reshape(5, 7)
    np.testing.assert_array_equal(codes, np.rint(kernel / scales[:, None]))


def test_float_islands_with_several_inputs_and_outputs(keras, tmp_path):
    layers = keras.layers
    inputs = [keras.Input([4], name="left"), keras.Input([3], name="right")]
    wave = layers.Lambda(tf.sin, name="wave")(layers.Dense(5)(inputs[0]))
    skipped = layers.Dense(5, name="skipped")(inputs[1])
    model = keras.Model(inputs, [layers.Dense(2, name="sum")(layers.Add()([wave, skipped])), wave])
    x = [images(shape=[4]), images(shape=[3], seed=1)]
    quantized = calibrated(model, x, rules=[qat.Rule("skipped", skip=True)])
    qat.export(quantized, tmp_path / "m.tflite")
    outputs = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()(left=x[0], right=x[1])
    for name, expected in zip(("sum", "wave"), quantized(x), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    expected = {"QUANTIZE": 3, "DEQUANTIZE": 2, "SIN": 1, "FULLY_CONNECTED": 1}
    assert float_operators(tmp_path / "m.tflite") == expected
    with pytest.raises(qat.QatError, match="'right' belongs to an op that stays float"):
        qat.export(quantized, tmp_path / "m.tflite", integer_io=True)


def test_unknown_image_sizes(keras, tmp_path):
    model = calibrated(network(keras, BODIES["reshape"], (None, None, 3)))
    assert_equals_litert(model, images(3, (7, 9, 3)), tmp_path / "m.tflite")
    assert float_operators(tmp_path / "m.tflite") == ONLY_AT_THE_ENDS


def test_integer_input_and_output(keras, tmp_path):
    model, path = calibrated(small_net(keras)), tmp_path / "m.tflite"
    qat.export(model, path, integer_io=True)
    assert not float_operators(path)
    interpreter = Interpreter(str(path))
    (in_scale, in_zero), (out_scale, out_zero) = (
        details[0]["quantization"]
        for details in (interpreter.get_input_details(), interpreter.get_output_details())
    )
    codes = np.random.default_rng(0).integers(-60, 60, (16, 12, 12, 3)).astype(np.int8)
    expected = model((codes.astype(np.float32) - in_zero) * in_scale)
    np.testing.assert_allclose(
        (run_litert(path, codes)[0] - float(out_zero)) * out_scale, expected, atol=1e-6
    )


def test_refusals_leave_an_earlier_file_in_place(keras, tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(b"earlier")
    diverged = calibrated(small_net(keras))
    diverged.get_layer("head").bias.assign([0, 0, np.nan, 0])
    for model, target, message in [
        (qat.quantize_model(small_net(keras)), path, r"qat\.calibrate"),
        (calibrated(small_net(keras), delay=10), path, "step 0 of its delay of 10"),
        (diverged, path, "bias of head holds NaN"),
        (calibrated(small_net(keras)), tmp_path / "missing/m.tflite", "cannot write"),
        (calibrated(small_net(keras)), tmp_path, "cannot write"),
    ]:
        with pytest.raises(qat.QatError, match=message):
            qat.export(model, target)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize(("method", "share"), [("nearest", 1), ("bilinear", 0.9)])
@pytest.mark.parametrize("size", [12, None])
def test_resizing(keras, method, share, size, tmp_path):
    def body(layers, x):
        return layers.Resizing(17, 23, method)(conv(layers, x))

    model = calibrated(network(keras, body, (size, size, 3)))
    assert_equals_litert(model, images(), tmp_path / "m.tflite", share)
    assert float_operators(tmp_path / "m.tflite") == ONLY_AT_THE_ENDS


@pytest.mark.parametrize("layer", ["Conv2D", "DepthwiseConv2D"])
def test_packing_changes_few_narrow_activations(keras, layer, tmp_path):
    def body(layers, x):
        return getattr(layers, layer)(*[8, 3][layer != "Conv2D" :], padding="same")(x)

    model = calibrated(network(keras, body), weight_bits=4, activation_bits=4)
    assert_equals_litert(model, images(seed=1), tmp_path / "m.tflite", share=0.99)


@pytest.mark.parametrize(("bits", "packed"), [(4, None), (3, True), (3, None), (4, False)])
def test_narrow_weights_are_stored_exactly(keras, bits, packed, tmp_path):
    model = network(keras, lambda layers, x: layers.Dense(5)(x), [7])
    quantized = calibrated(model, x := images(shape=[7]), weight_bits=bits)
    qat.export(quantized, path := tmp_path / "m.tflite", packed=packed)
    file = read_litert(path)
    (tensor,) = (t for t in file.subgraphs[0].tensors if t.name.endswith(b"/kernel"))
    stored, kernel = file.buffers[tensor.buffer].data, model.get_weights()[0].T
    assert len(stored) == (18 if packed or (packed is None and bits == 4) else 35)
    codes = (
        np.column_stack([stored << 4, stored]).view(np.int8) >> 4
        if len(stored) == 18
        else stored.view(np.int8)
    )
    expected = np.rint(kernel / np.abs(kernel).max(1, keepdims=True) * (2 ** (bits - 1) - 1))
    np.testing.assert_array_equal(codes.ravel()[:35], expected.ravel())
    np.testing.assert_allclose(run_litert(path, x)[0], quantized(x), atol=0.03)


def test_16_bit_activations(keras, tmp_path):
    def body(layers, x):
        x = layers.Add()([conv(layers, x, activation="swish"), conv(layers, x, activation="relu")])
        return layers.Dense(3, "softmax")(layers.ELU(name="elu")(layers.MaxPool2D()(x)))

    model, path, x = network(keras, body), tmp_path / "m.tflite", images()
    errors = {}
    for bits in (8, 16):
        quantized = qat.quantize_model(model, activation_bits=bits)
        floats = [(row.path, row.note) for row in qat.plan(quantized) if not row.quantized]
        fit(quantized, x, model(x), optimizer=keras.optimizers.SGD(0.0))
        qat.export(quantized, path)
        errors[bits] = np.abs(run_litert(path, x)[0] - model(x)).mean()
    assert floats == [("elu", "LiteRT has no 16-bit form of it")]
    assert errors[16] < errors[8] / 3
    np.testing.assert_allclose(run_litert(path, x)[0], quantized(x), atol=1e-3)


def test_a_file_that_differs_is_never_written(keras, tmp_path, monkeypatch):
    (path := tmp_path / "m.tflite").write_bytes(b"earlier")
    monkeypatch.setitem(EMITTERS, "add", EMITTERS["subtract"])
    with pytest.raises(
        qat.QatError, match=r"differs from the trained one, first in residual \(add"
    ):
        qat.export(calibrated(small_net(keras)), path)
    assert path.read_bytes() == b"earlier"
