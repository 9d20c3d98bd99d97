import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.frontends.tf1 import Model, train, v1


def trained(path, quantized=True, clones=("",), steps=2, start_from=None, **options):
    model = Model(clones=clones)
    if quantized:
        qat.create_training_graph(model.graph, **options)
    return train(model, steps, path, start_from)


def evaluated(restore, **options):
    model = Model(width=options.pop("width", 8))
    qat.create_eval_graph(model.graph, **options)
    with model.graph.as_default(), v1.Session() as session:
        restore(session)
        return session.run(model.held["logits"], model.feed())


def test_two_clones_resume_as_one_and_restore_with_a_stock_saver(tmp_path):
    before = trained(tmp_path / "a", clones=["clone_0", "clone_1"])
    np.testing.assert_equal(trained(None, steps=0, start_from=tmp_path / "a"), before)
    assert trained(tmp_path / "b", start_from=tmp_path / "a.index")["qat/step"] == 4
    np.testing.assert_array_equal(
        evaluated(lambda session: v1.train.Saver().restore(session, str(tmp_path / "b"))),
        evaluated(lambda session: qat.restore(session, tmp_path)),
    )


def test_a_float_checkpoint_starts_the_ranges_fresh(tmp_path, caplog):
    floats = trained(tmp_path / "float", quantized=False)
    with caplog.at_level("INFO", "absl"):
        restored = trained(None, steps=0, start_from=tmp_path / "float")
    assert caplog.text.count("ranges start fresh") == 1
    np.testing.assert_equal({name: restored[name] for name in floats}, floats)
    assert not restored["net/stem/weights/relu/qat_range"].any()


def test_optimizer_slots_may_be_missing_but_weights_may_not(tmp_path):
    model = Model()
    with model.session() as session:
        variables = model.variables()
        v1.train.Saver(variables).save(session, str(tmp_path / "weights"))
        del variables["net/stem/moving_mean"]
        v1.train.Saver(variables).save(session, str(tmp_path / "part"))
    assert trained(None, start_from=tmp_path / "weights")["global_step"] == 2
    with pytest.raises(
        qat.QatError, match="lacks 1 of the model's weights, such as net/stem/moving_mean"
    ):
        trained(None, start_from=tmp_path / "part")


@pytest.mark.parametrize(
    ("training", "evaluation", "message"),
    [
        ({"quantized": False}, {}, "has no range for 7 of 7"),
        ({"steps": 0}, {}, "has no range"),
        ({"weight_bits": 4}, {}, 'trained with {"weight_bits": 4'),
        ({}, {"width": 4}, r"has shape \(3, 3, 3, 8\)"),
    ],
)
def test_checkpoints_that_cannot_be_evaluated(tmp_path, training, evaluation, message):
    trained(tmp_path / "m", **training)
    with pytest.raises(qat.QatError, match=message):
        evaluated(lambda session: qat.restore(session, tmp_path / "m"), **evaluation)


def test_a_stock_saver_cannot_evaluate_at_other_widths_either(tmp_path):
    trained(tmp_path / "m", weight_bits=4)
    with pytest.raises(Exception, match="was trained with"):
        evaluated(lambda session: v1.train.Saver().restore(session, str(tmp_path / "m")))


def test_training_may_go_on_at_other_widths(tmp_path):
    trained(tmp_path / "a")
    trained(tmp_path / "b", start_from=tmp_path / "a", weight_bits=4)
    assert evaluated(lambda session: qat.restore(session, tmp_path / "b"), weight_bits=4).std() > 0


def test_a_path_that_looks_like_a_data_file(tmp_path):
    saved = trained(tmp_path / "run.data-01/m")
    np.testing.assert_equal(trained(None, steps=0, start_from=tmp_path / "run.data-01/m"), saved)


def test_a_missing_variable_outside_the_network_is_an_error_too(tmp_path):
    trained(tmp_path / "m")
    model = Model()
    with model.graph.as_default():
        v1.get_variable("centers", [3], trainable=False)
    qat.create_eval_graph(model.graph)
    with pytest.raises(qat.QatError, match="such as centers"), model.session(tmp_path / "m"):
        pass


def test_a_path_that_is_no_checkpoint(tmp_path):
    with pytest.raises(qat.QatError, match="not a readable checkpoint"):
        evaluated(lambda session: qat.restore(session, tmp_path))


def test_contribs_ranges_carry_over_and_other_tensors_stay_float_until_trained(tmp_path):
    values = trained(tmp_path / "float", quantized=False) | {"fake_quantization_step": np.int64(7)}
    for clone, high in enumerate([4, 5]):
        scope = f"clone_{clone}/net/stem/act_quant"
        values |= {
            f"{scope}/min": 0.0,
            f"{scope}/max": float(high),
            f"{scope}/{scope}/max/biased": 0.1,
        }
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "contrib"),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(map(tf.constant, values.values())),
    )
    restored = trained(None, steps=0, start_from=tmp_path / "contrib")
    assert restored["net/stem/weights/relu/qat_range"][:2].tolist() == [0, 5]
    assert restored["qat/step"] == 7
    assert (
        trained(None, steps=1, start_from=tmp_path / "contrib")["net/stem/weights/input/qat_range"][
            2
        ]
        == 1
    )

    model = Model()
    with model.session(tmp_path / "float") as session:
        floats = session.run(model.held["logits"], model.feed())
    qat.create_eval_graph(model.graph)
    with model.session(tmp_path / "contrib") as session:
        held = session.run(model.held, model.feed())
        model.freeze(session, tmp_path / "frozen.pb")
    np.testing.assert_allclose(held["relu"] * 51, np.rint(held["relu"] * 51), atol=1e-3)
    assert np.linalg.norm(held["logits"] - floats) < 0.05 * np.linalg.norm(floats)
    with pytest.raises(qat.QatError, match="no range for 6 tensors"):
        qat.export_frozen(tmp_path / "frozen.pb", tmp_path / "m.tflite")
