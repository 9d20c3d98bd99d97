import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import qat
from tests.frontends import old_graphs
from tests.helpers import (
    ONLY_AT_THE_ENDS,
    calibrated,
    float_operators,
    images,
    network,
    run_litert,
    small_net,
)
from tests.kernels.cases import relative_error

X = images()


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


def assert_quantizes(model, data, expected, **settings):
    """Returns the signature's names."""
    qat.quantize(model, data, path := data.parent / "m.tflite", **settings)
    assert relative_error(run_litert(path, X)[0], expected) < 0.04
    assert float_operators(path) == ONLY_AT_THE_ENDS
    return Interpreter(str(path)).get_signature_list()["serving_default"]


@pytest.mark.parametrize("name", ["m.pb", "m.pbtxt"])
def test_a_messy_frozen_graph(name, data, tmp_path):
    graph_def = old_graphs.messy_frozen_graph()
    tf.io.write_graph(graph_def, str(tmp_path), name, as_text=name.endswith("txt"))
    names = assert_quantizes(tmp_path / name, data, old_graphs.expected_logits(X))
    assert names == {"inputs": ["image"], "outputs": ["logits"]}
    ops = [layer.op for layer in qat.inspect(tmp_path / name).layers]
    assert ops == ["conv + batch norm + relu6"] * 2 + ["max", "dense"]


def test_a_tail_that_litert_cannot_run_says_where_to_cut(data, tmp_path):
    graph_def = old_graphs.messy_frozen_graph(old_graphs.looped_suppression)
    (path := tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
    found = qat.inspect(path, outputs="detections")
    assert [island.place for island in found.islands] == ["after"]
    assert "--outputs logits" in found.obstacle
    with pytest.raises(qat.QatError, match=r"no TensorArray.*--outputs logits"):
        qat.quantize(path, data, tmp_path / "m.tflite", outputs="detections")
    assert_quantizes(path, data, old_graphs.expected_logits(X), outputs="logits")


def test_suppression_keeps_its_number_of_boxes(data, tmp_path):
    def tail(logits):
        boxes = tf.constant([[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3], [4, 4, 5, 5]])
        tf.gather(logits[0], tf.image.non_max_suppression(boxes, logits[0], 10), name="kept")

    (tmp_path / "m.pb").write_bytes(old_graphs.messy_frozen_graph(tail).SerializeToString())
    qat.quantize(tmp_path / "m.pb", data, tmp_path / "m.tflite")
    logits = old_graphs.expected_logits(X[:1])[0]
    expected = sorted([logits[:2].max(), *logits[2:]], reverse=True)
    np.testing.assert_allclose(run_litert(tmp_path / "m.tflite", X[:1])[0], expected, atol=0.15)


def test_boxes_are_decoded_in_float(data, tmp_path):
    anchors = np.float32([10, 200, 3000, 4000])
    graph_def = old_graphs.messy_frozen_graph(lambda logits: tf.add(logits * 0.1, anchors, "boxes"))
    (tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
    qat.quantize(tmp_path / "m.pb", data, tmp_path / "m.tflite")
    expected = old_graphs.expected_logits(X) * 0.1 + anchors
    np.testing.assert_allclose(run_litert(tmp_path / "m.tflite", X)[0], expected, atol=0.05)


@pytest.mark.parametrize("resource", [False, True])
def test_a_training_checkpoint_with_no_collections(resource, data, tmp_path):
    old_graphs.save_training_checkpoint(tmp_path / "model", resource)
    with pytest.raises(qat.QatError, match=r"ambiguous; give --outputs\. Candidates: logits"):
        qat.inspect(tmp_path / "model")
    for path in (tmp_path / "model.meta", tmp_path):
        assert_quantizes(path, data, old_graphs.expected_logits(X), outputs=["logits"])
    with pytest.raises(qat.QatError, match="does not know the op ImageProjective"):
        qat.inspect(tmp_path / "model", outputs=["logits", "augment"])
    with pytest.raises(qat.QatError, match="no node 'logit'; similar names are logits"):
        qat.inspect(tmp_path / "model", outputs=["logit"])


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "saved"])
def test_keras_files_and_saved_models(keras, name, data, tmp_path):
    model = small_net(keras)
    (model.export if name == "saved" else model.save)(str(tmp_path / name))
    names = assert_quantizes(tmp_path / name, data, model(X))
    assert names["inputs"] == [model.layers[0].name] or name == "saved"
    found = qat.inspect(tmp_path / name, rules=[qat.Rule("project", skip=True)])
    (island,) = found.islands
    assert (island.place, island.converted) == ("inside", 2 * 12 * 12 * 8)
    assert island.share * found.operations == pytest.approx(12 * 12 * 8 * 8)


def test_a_trained_model_keeps_its_ranges(keras, tmp_path):
    (model := calibrated(small_net(keras), weight_bits=5)).save(tmp_path / "m.keras")
    qat.quantize(tmp_path / "m.keras", None, tmp_path / "m.tflite")
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", X)[0], model(X))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_loading_runs_no_code(keras, name, tmp_path, capfd):
    network(keras, lambda L, x: L.Lambda(lambda x: print("ran") or x)(L.Dense(2)(x))).save(
        tmp_path / name
    )
    capfd.readouterr()
    with pytest.raises(qat.QatError, match="cannot read"):
        qat.inspect(tmp_path / name)
    assert "ran\n" not in capfd.readouterr().out


def test_broken_files_get_one_line(keras, tmp_path):
    model = small_net(keras)
    model.export(str(tmp_path / "saved"))
    for name in ("m.keras", "m.h5"):
        model.save(tmp_path / name)
    (tmp_path / "m.pb").write_bytes(old_graphs.messy_frozen_graph().SerializeToString())
    for name in ("m.keras", "m.h5", "m.pb", "saved/saved_model.pb"):
        content = (tmp_path / name).read_bytes()
        for broken in (content[: len(content) // 2], b"", b"hello"):
            (tmp_path / name).write_bytes(broken)
            with pytest.raises(qat.QatError) as error:
                qat.inspect(tmp_path / name)
            assert "\n" not in str(error.value)
    with pytest.raises(qat.QatError, match="does not exist"):
        qat.inspect(tmp_path / "missing.pb")
