import dataclasses
import json
from pathlib import Path

import keras
import numpy as np
import pytest

import qat
from qat.analysis import supported
from tests.helpers import calibrated, images, network, run_litert, run_qat, small_net
from tests.kernels.cases import relative_error


def fragile_net():
    """One channel of `wide` is huge and unused, which leaves its grid too coarse for the rest."""

    def body(L, x):
        x = L.Conv2D(8, 1, name="wide")(L.Conv2D(8, 3, activation="relu", name="first")(x))
        x = L.Activation("softsign", name="odd")(L.Conv2D(8, 1, name="narrow")(x))
        return L.Dense(4, "softmax", name="head")(L.Flatten()(x))

    keras.utils.set_random_seed(0)
    model = network(keras, body)
    for name, factors in (("wide", [300] + [1] * 7), ("narrow", [[0]] + [[1]] * 7)):
        model.get_layer(name).kernel.assign(model.get_layer(name).kernel * np.float32(factors))
    return model


def test_a_report_measures_the_file_and_blames_the_right_layer(tmp_path):
    model, x = fragile_net(), images(200)
    expected = model.predict(x, verbose=0)
    labels = np.where(np.arange(200) < 150, expected.argmax(1), (expected.argmax(1) + 1) % 4)
    np.savez(data := tmp_path / "d.npz", x=x, labels=labels)
    report = qat.report(model, data)
    qat.quantize(model, data, tmp_path / "m.tflite")
    (actual,) = run_litert(tmp_path / "m.tflite", x)
    assert report.bytes == (tmp_path / "m.tflite").stat().st_size
    assert report.quality.float_accuracy == pytest.approx(0.75)
    assert report.quality.accuracy == pytest.approx(np.mean(actual.argmax(1) == labels))
    assert report.quality.agreement == pytest.approx(
        np.mean(actual.argmax(1) == expected.argmax(1))
    )
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))
    assert report.quality.errors == {"head": pytest.approx(error, 0.01)}
    ((path, share),) = report.most_sensitive(1)
    assert (path, share > 0.9) == ("wide", True)
    errors = {
        layer.path: error
        for layer, error in zip(report.inspection.layers, report.errors, strict=True)
    }
    assert errors["first"] < 0.03 < 0.3 < errors["narrow"]
    assert errors["odd"] is None
    assert "--skip '^(wide|" in str(report)
    assert "costliest is odd" in report.advice()[3]

    dataclasses.replace(report, name="<b>first").save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;first" in page
    assert not any(text in page for text in ("<b>", "<script", "http", "src="))
    mended = qat.report(model, data, rules=[qat.Rule("wide|narrow", skip=True)])
    assert mended.quality.errors["head"] < error / 5


def test_a_report_is_not_fooled_by_offsets_or_wrong_labels(tmp_path):
    def body(L, x):
        return [
            L.Dense(2, name="far")(x),
            L.Dense(5, name="other")(L.LSTM(3)(L.Reshape((2, 3))(x))),
        ]

    model, x = network(keras, body, [6]), images(shape=[6])
    model.get_layer("far").bias.assign([0, 300])
    np.savez(data := tmp_path / "d.npz", x=x, labels=np.arange(64) % 2)
    report = qat.report(model, data, weight_bits=3)
    assert (report.quality.agreement, report.quality.accuracy) == (1, None)
    assert "about chance" in report.method()
    assert report.quality.errors["far"] > 0.2
    assert "accuracy holds" not in str(report)


def test_mixed_widths_keep_to_the_budget_and_lose_less(tmp_path):
    def body(L, x):
        return L.Dense(4)(L.Dense(96, "relu", name="large")(L.Dense(96, "relu", name="small")(x)))

    keras.utils.set_random_seed(0)
    model, x = network(keras, body, [6]), images(256, [6])
    uniform = calibrated(model, x, weight_bits=4)
    qat.Config(rules=qat.choose_widths(uniform, x, average_bits=4)).save(tmp_path / "c.json")
    config = qat.Config.load(tmp_path / "c.json")
    sizes = {layer.name: np.prod(layer.kernel.shape) for layer in model.layers[1:]}
    bits = [config.for_layer(name).weight_bits for name in sizes]
    assert np.average(bits, weights=list(sizes.values())) <= 4
    config = qat.Config(rules=qat.choose_widths(uniform, x, average_bits=4.3))
    errors = [
        relative_error(one(x), model(x)) for one in (calibrated(model, x, config=config), uniform)
    ]
    assert errors[0] < 0.75 * errors[1]


def test_the_commands(tmp_path):
    small_net(keras).save(model := tmp_path / "m.keras")
    np.save(data := tmp_path / "x.npy", images())
    (config := tmp_path / "c.json").write_text('{"weight_bits": 5}', "utf-8-sig")
    flags = [model, "--data", data, "--config", config, "--skip", "project"]
    printed = run_qat("report", *flags, "-o", tmp_path / "r.json")
    assert "What to do next" in printed
    notes = [
        layer["note"]
        for layer in json.loads((tmp_path / "r.json").read_text())["inspection"]["layers"]
    ]
    assert notes[1:3] == ["w5 a8 per-channel", "skipped by a rule"]
    printed = run_qat("quantize", *flags, "-o", tmp_path / "no/m.tflite", fails=True)
    assert printed.startswith("qat: cannot write")
    assert printed.count("\n") == 1


def test_the_docs_list_the_op_table():
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    assert supported.as_markdown() in page, "paste supported.as_markdown() into docs/ops.md"
