import os
from unittest import mock

import numpy as np
import pytest
import tf_keras as keras

import qat
from tests.helpers import calibrated, fit, images, network, ranges, read_litert
from tests.kernels.cases import relative_error

with mock.patch.dict(os.environ):  # It sets a variable that other tests' processes would inherit.
    import tensorflow_model_optimization as tfmot

quantization, sparsity, L = tfmot.quantization.keras, tfmot.sparsity.keras, keras.layers


def net(mark=lambda layer: layer):
    def body(L, x):
        x = L.ReLU(name="relu")(L.BatchNormalization()(mark(L.Conv2D(8, 3, name="stem"))(x)))
        x = L.Conv2D(8, 3, activation="relu", name="middle")(x)
        return mark(L.Dense(4, "softmax", name="head"))(L.GlobalAveragePooling2D()(x))

    keras.utils.set_random_seed(0)
    return network(keras, body)


def test_only_marked_layers_are_quantized():
    model = net(quantization.quantize_annotate_layer)
    quantized = calibrated(model)
    assert {row.path for row in qat.plan(quantized) if row.quantized} == {"stem", "head"}
    assert relative_error(quantized(images()), model(images())) < 0.03


def test_weights_and_ranges_come_from_a_tfmot_model(tmp_path):
    trained = quantization.quantize_model(net())
    fit(trained, images(), np.zeros([64, 4]), steps=3)
    theirs = {weight.name: weight.numpy() for weight in trained.weights}
    quantized = qat.quantize_model(trained)
    np.testing.assert_array_equal(quantized.get_layer("stem").kernel, theirs["stem/kernel:0"])
    ours = ranges(quantized)
    assert ours["conv2d/kernel/relu"][1] == theirs["quant_relu/output_max:0"]
    assert ours["dense/kernel/output"][0] == theirs["quant_head/pre_activation_min:0"]
    assert relative_error(quantized(images()), trained(images())) < 0.03
    qat.export(quantized, tmp_path / "m.tflite")


@pytest.mark.parametrize("stripped", [False, True])
def test_pruned_zeros_survive_training_and_export(stripped, tmp_path):
    pruned = sparsity.prune_low_magnitude(net(), sparsity.ConstantSparsity(0.6, 0, frequency=1))
    pruned.compile("sgd", "mse")
    pruned.fit(images(), np.zeros([64, 4]), callbacks=[sparsity.UpdatePruningStep()], verbose=0)
    source = sparsity.strip_pruning(pruned) if stripped else pruned
    model = qat.quantize_model(source)
    before = model.get_layer("middle").kernel.numpy()
    assert np.mean(before == 0) == pytest.approx(0.6, abs=0.01)
    fit(model, images(), np.zeros([64, 4]), 5, keras.optimizers.AdamW(0.01))
    after = model.get_layer("middle").kernel.numpy()
    np.testing.assert_array_equal(after == 0, before == 0)
    assert not np.array_equal(after, before)
    qat.export(model, tmp_path / "m.tflite")
    file = read_litert(tmp_path / "m.tflite")
    (kernel,) = (t for t in file.subgraphs[0].tensors if list(t.shape) == [8, 3, 3, 8])
    assert not file.buffers[kernel.buffer].data[before.transpose(3, 0, 1, 2).ravel() == 0].any()

    dense = qat.quantize_model(source, keep_zeros=False)
    fit(dense, images(), np.zeros([64, 4]), 2)
    assert np.mean(dense.get_layer("middle").kernel == 0) < 0.3
