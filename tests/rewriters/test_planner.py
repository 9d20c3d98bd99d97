import pytest
import tensorflow as tf

import qat
from tests.helpers import network, small_net


def rows(model, **options):
    return [(row.op, row.quantized) for row in qat.plan(qat.quantize_model(model, **options))]


def test_the_printed_plan(keras):
    rules = [qat.Rule("stem", weight_bits=4, per_channel=False), qat.Rule("^project$", skip=True)]
    lines = str(qat.plan(qat.quantize_model(small_net(keras), rules=rules))).splitlines()
    assert [" ".join(line.split()) for line in lines[1:5] + lines[-2:]] == [
        "stem conv + batch norm + relu6 w4 a8 per-tensor",
        "depthwise depthwise conv + batch norm + relu w8 a8 per-channel",
        "project conv float: skipped by a rule",
        "residual add a8",
        "head dense w8 a8 per-channel",
        "5 quantized, 1 float",
    ]


def test_keys_are_the_checkpoint_format(keras):
    depthwise = "depthwise_conv2d/" + (
        "kernel" if keras.__name__ == "keras" else "depthwise_kernel"
    )
    expected = [
        "conv2d/kernel/input",
        "conv2d/kernel/relu",
        "conv2d_1/kernel/add",
        "conv2d_1/kernel/mean",
        "conv2d_1/kernel/output",
        "dense/kernel/output",
        f"{depthwise}/relu",
    ]
    for _ in range(2):
        assert list(qat.quantize_model(small_net(keras)).qat_ranges) == expected


def test_each_call_site_of_a_shared_layer_has_its_own_range(keras):
    def body(layers, x):
        shared = layers.Conv2D(3, 1)
        return shared(shared(x))

    keys = list(qat.quantize_model(network(keras, body)).qat_ranges)
    assert keys == ["conv2d/kernel.1/output", "conv2d/kernel/input", "conv2d/kernel/output"]


def test_an_unknown_op_stays_float_with_its_reason(keras):
    def body(layers, x):
        return layers.Conv2D(2, 1)(layers.Lambda(tf.sin, name="wave")(layers.Conv2D(2, 1)(x)))

    row = list(qat.plan(qat.quantize_model(network(keras, body))))[1]
    assert row == ("wave", "Sin", False, "qat has no integer form of this op")


def test_a_tensor_with_two_readers_ends_the_fusion(keras):
    def body(layers, x):
        x = layers.Conv2D(2, 1)(x)
        return [layers.ReLU()(x), x]

    assert rows(network(keras, body)) == [("conv", True), ("relu", True)]


def test_a_mask_in_front_of_a_softmax_is_not_rounded(keras):
    x, mask = keras.Input([4]), keras.Input([3])
    y = keras.layers.Softmax()(keras.layers.Add()([keras.layers.Dense(3)(x), mask]))
    assert rows(keras.Model([x, mask], y)) == [("dense", True), ("add", False), ("softmax", False)]


def test_probabilities_and_boxes_do_not_share_a_scale(keras):
    def body(layers, x):
        return layers.Concatenate()([layers.Dense(2, "sigmoid")(x), layers.Dense(4)(x)])

    assert rows(network(keras, body, [5]))[-1] == ("concat", False)


def test_rules_reach_into_nested_models(keras):
    inner = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, name="fc")], name="inner")
    model = network(keras, lambda layers, x: layers.Dense(2, name="fc")(inner(x)), [4])
    plan = qat.plan(qat.quantize_model(model, rules=[qat.Rule("^inner/fc", skip=True)]))
    assert [(row.path, row.quantized) for row in plan] == [("inner/fc", False), ("fc", True)]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([qat.Rule("nowhere", skip=True)], "'nowhere' matches no layer.*'stem'"),
        ([qat.Rule("e", weight_bits=4), qat.Rule("stem")], "earlier rules take"),
        ([qat.Rule("", skip=True)], "nothing to quantize"),
    ],
)
def test_useless_rules_are_errors(keras, rules, message):
    with pytest.raises(qat.QatError, match=message):
        qat.quantize_model(small_net(keras), rules=rules)
