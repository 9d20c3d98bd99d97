import numpy as np
import pytest
import tensorflow as tf

import qat
from qat.litert.operators import EMITTERS
from qat.rewriters.table import KINDS
from tests.helpers import ONLY_AT_THE_ENDS, calibrated, float_operators, images, network, run_litert
from tests.kernels.cases import relative_error
from tests.litert.patterns import BODIES, one_dimensional, transposed

# LiteRT rounds some op of these in its own way, so the ends agree only nearly. Export checks that
# each op is within one step.
NEARLY = {"transposed", "1-D", "clamps", "matmul", "attention", "upsampling", "hard swish"}
NEARLY |= {"leaky relu", "prelu", *(name for name in BODIES if "layer norm" in name)}


def results(model, x):
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_sum(y * tf.random.stateless_normal(tf.shape(y), [1, 2], mean=1))
        gradients = tape.gradient(loss, model.trainable_weights)
        return y, tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)

    return step()


@pytest.mark.parametrize("name", BODIES)
def test_each_pattern_trains_like_float_and_exports_in_integers(keras, name, tmp_path):
    model, x, path = network(keras, BODIES[name]), images(16), tmp_path / "m.tflite"
    if name == "attention":
        next(layer for layer in model.layers if "attention" in layer.name)._dropout_layer.rate = 0.0
    # TensorFlow's float convolution has no channels-first gradient on a CPU, nor a grouped one.
    expected = None if name in ("channels first", "groups") else results(model, x)
    quantized = qat.quantize_model(model, in_place=True, strict=True, gradient_dtype="float32")
    actual = results(quantized, x)  # The first step computes in float.
    for ours, theirs in zip(actual, expected or (), strict=False):
        assert relative_error(ours, theirs) < 2e-4

    qat.export(quantized, path, sample=x)
    (exported,), trained = run_litert(path, x), quantized(x).numpy()
    assert len(np.unique(trained)) > 2
    if name in NEARLY:
        assert relative_error(exported, trained) < 0.02
    else:
        assert np.abs(exported - trained).max() < 1.01 * np.diff(np.unique(trained)).min()
        assert (exported == trained).mean() >= 0.999
    copies = {"TILE": 1, "QUANTIZE": 2} if name == "class token" else {}
    assert float_operators(path) == ONLY_AT_THE_ENDS | copies


def test_every_kind_can_be_exported():
    assert KINDS.keys() - EMITTERS.keys() == {"identity", "dropout", "layer_norm"}


@pytest.mark.parametrize("body", [transposed, one_dimensional, BODIES["layer norm"]])
def test_unknown_sizes(keras, body, tmp_path):
    model = network(keras, body, (None, None, 3))
    quantized, x = calibrated(model, strict=True), images(3, (15, 19, 3)) / 2
    qat.export(quantized, tmp_path / "m.tflite")
    assert relative_error(run_litert(tmp_path / "m.tflite", x)[0], model(x)) < 0.06


def test_channels_first_equals_channels_last(keras, tmp_path):
    def last(L, x):
        x = L.MaxPool2D()(L.ReLU()(L.BatchNormalization()(L.Conv2D(6, 3)(x))))
        return L.GlobalAveragePooling2D()(L.Conv2D(4, 1, activation="relu")(x))

    first, last = (calibrated(network(keras, body)) for body in (BODIES["channels first"], last))
    last.set_weights(first.get_weights())
    for ours, theirs in zip(results(first, images()), results(last, images()), strict=True):
        assert relative_error(ours, theirs) < 0.01


def test_an_embedding_with_a_mask(keras, tmp_path):
    tokens, layers = keras.Input([7], dtype="int32"), keras.layers
    rows = layers.Dense(5, "relu")(layers.Embedding(50, 8, mask_zero=True)(tokens))
    model = keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(rows)))
    x = np.random.default_rng(0).integers(0, 50, (32, 7), np.int32)
    x[:, 4:] = 0
    quantized = calibrated(model, x)
    assert next(iter(qat.plan(quantized)))[1:3] == ("embedding", True)
    qat.export(quantized, tmp_path / "m.tflite")
    assert relative_error(run_litert(tmp_path / "m.tflite", x)[0], model(x)) < 0.05
    quantized.compile("sgd", "mse")
    quantized.fit(x, np.ones([32, 2]), verbose=0)
    assert not np.array_equal(quantized.layers[1].embeddings, model.layers[1].embeddings)


def test_a_causal_mask_stays_float(keras):
    def body(L, x):
        return L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)

    model, x = network(keras, body, (9, 6)), images(shape=(9, 6))
    assert relative_error(calibrated(model, x)(x), model(x)) < 0.06


def test_a_loop_stays_float_and_strict_refuses_it(keras, tmp_path):
    model = network(keras, lambda L, x: L.Dense(2)(L.LSTM(4, name="memory")(L.Dense(3)(x))), (5, 3))
    x = images(shape=(5, 3))
    quantized = calibrated(model, x)
    assert any(row.path.startswith("memory") and not row.quantized for row in qat.plan(quantized))
    quantized.compile("sgd", "mse")
    quantized.fit(x, np.ones([64, 2]), verbose=0)
    qat.export(quantized, tmp_path / "m.tflite")
    assert relative_error(run_litert(tmp_path / "m.tflite", x[:1])[0], quantized(x[:1])) < 0.03
    with pytest.raises(qat.QatError, match=r"strict is set.*in memory"):
        qat.quantize_model(model, strict=True)
    qat.quantize_model(model, strict=True, rules=[qat.Rule("memory", skip=True)])
