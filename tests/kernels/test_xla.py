"""The portable ops as a GPU gets them, compiled for the CPU."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings

import qat
from qat.kernels import choice
from qat.kernels.portable import Portable, Xla
from tests.frontends.tf1 import Model
from tests.helpers import calibrated, executed_ops, images, network, small_net
from tests.kernels.cases import assert_within_a_step, cases, relative_error
from tests.kernels.test_native import LARGE


@settings(max_examples=8)
@given(cases())
@example(LARGE[-2])
@example(LARGE[-3])
def test_compiled_ops_equal_uncompiled_ones(case):
    case = replace(case, active=True)
    expected, expected_gradients = case.run(Portable())
    for backend in (Portable(Xla.EACH_OP, tf.bfloat16, narrow=True), Portable(Xla.ELEMENTWISE)):
        results, gradients = case.run(backend)
        assert_within_a_step(results["y"], expected["y"], results["step"])
        for name, gradient in gradients.items():
            assert gradient.size == 1 or relative_error(gradient, expected_gradients[name]) < 0.01


def test_one_widening_convolution_and_compact_tensors_for_the_backward_pass(keras):
    def body(L, x):
        x = L.ReLU()(L.BatchNormalization()(L.Conv2D(8, 3, padding="same")(x)))
        return L.ReLU()(L.BatchNormalization()(L.DepthwiseConv2D(3, padding="same")(x)))

    model, x = calibrated(network(keras, body)), tf.constant(images(5))

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    text = step.experimental_get_compiler_ir(x)(stage="stablehlo")
    types = re.findall(
        r"stablehlo.convolution.*: \(tensor<\S*x(\w+)>, .*-> tensor<\S*x(\w+)>", text
    )
    # The first layer's input needs no gradient.
    assert Counter(types) == {("bf16", "f32"): 2, ("bf16", "bf16"): 3}
    # The backward pass reads only what went through the barriers: 2 + 2 bytes for each value.
    barriers = re.findall(r"stablehlo.optimization_barrier.* : (.*>)", text)
    assert Counter(barriers)["tensor<5x12x12x8xbf16>, tensor<5x12x12x8xbf16>"] == 2
    assert not any("f32" in kept for kept in barriers)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Ops without a device count as being on a GPU."""
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["GPU"])


def test_a_gpu_gets_two_clusters_for_a_layer_without_jit_compile(keras, pretend_gpu):
    model = calibrated(network(keras, lambda L, x: L.BatchNormalization()(L.Conv2D(4, 3)(x))))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return y, tape.gradient(y, model.trainable_weights)

    ops = executed_ops(step, images())
    assert ops["_XlaRun"] + ops["XlaLaunch"] + ops["PartitionedCall"] == 3  # And one for the input.
    assert not any(name.startswith("Qat") or "Conv" in name for name in ops)


def test_changing_image_sizes_are_not_compiled(keras, pretend_gpu):
    model = calibrated(network(keras, lambda L, x: L.Conv2D(4, 3)(x), (None, None, 3)))
    step = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec([None, None, None, 3])]
    )
    assert executed_ops(step, images())["Conv2D"] == 1


def test_each_clone_gets_the_backend_of_its_device(native_ops):
    model = Model(clones=["clone_0", "clone_1"])
    for op in model.graph.get_operations():
        op._set_device("/device:GPU:0" if op.name.startswith("clone_1") else "/device:CPU:0")
    qat.create_training_graph(model.graph)
    devices = {
        kind: {op.device for op in model.graph.get_operations() if op.type == kind}
        for kind in ("QatLayer", "PartitionedCall")
    }
    assert devices == {"QatLayer": {"/device:CPU:0"}, "PartitionedCall": {"/device:GPU:0"}}


def test_a_session_with_ref_variables_trains_as_on_the_cpu(monkeypatch, native_ops):
    def losses():
        model = Model(clones=[""])
        qat.create_training_graph(model.graph)
        with model.graph.as_default():
            step = [
                tf.compat.v1.train.GradientDescentOptimizer(1e-3).minimize(model.loss),
                model.update_ops,
            ]
        with model.session() as session:
            return [session.run([model.loss, step], model.feed())[0] for _ in range(3)]

    expected = losses()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["GPU"])
    assert isinstance(choice.choose_backend(qat.Config(), choice.runs_on_cpu("")), Portable)
    np.testing.assert_allclose(losses(), expected, rtol=0.02)


def test_the_delay_stays_in_float32_under_xla(keras):
    model = small_net(keras)
    quantized = qat.quantize_model(model, delay=5)
    np.testing.assert_allclose(
        tf.function(quantized, jit_compile=True)(images()), model(images()), atol=1e-5
    )
