"""TF1 graphs. The real clients are in tests/integrations."""

import numpy as np
import pytest
import tensorflow as tf

import qat
from tests.frontends.tf1 import Model, X, train, v1
from tests.helpers import float_operators, run_litert


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("updates", ["collected", "in place", "frozen"])
def test_during_the_delay_training_is_the_float_graphs(resource, updates):
    values = []
    for quantized in (False, True):
        # Two clones would race to update the moving statistics in place, in float too.
        clones = ["a"] if updates == "in place" else ["a", "b"]
        model = Model(clones=clones, resource=resource, updates=updates)
        if quantized:
            qat.create_training_graph(model.graph, quant_delay=9, gradient_dtype="float32")
        values.append(train(model, steps=2))
    for name, expected in values[0].items():
        np.testing.assert_allclose(values[1][name], expected, atol=1e-4, err_msg=name)


def test_names_do_not_depend_on_the_clones():
    def names(**options):
        model = Model(**options)
        (qat.create_training_graph if options else qat.create_eval_graph)(model.graph)
        return {name for name in model.variables() if "qat" in name}

    expected = {"qat/step", "qat/widths"} | {
        f"net/{key}/qat_range"
        for key in (
            "stem/weights/input",
            "stem/weights/relu",
            "dilated/weights/batch_norm",
            "bare/weights/output",
            "bare/weights/add",
            "head/weights/output",
            "head/weights.1/output",
        )
    }
    assert names() == expected
    for clones in ([""], ["", ""], ["clone_0", "clone_1", "clone_2"], ["tower_1", "gpu1"]):
        assert names(clones=clones) == expected


def test_clones_share_ranges_that_move_once_per_step_and_only_with_gradients():
    model = Model(clones=["clone_0", "clone_1"])
    qat.create_training_graph(model.graph)
    with model.session() as session:
        session.run([model.loss, model.summaries], model.feed())
        assert session.run("qat/step/Read/ReadVariableOp:0") == 0
    values = train(model, steps=3)
    assert values["qat/step"] == 3
    np.testing.assert_allclose(
        values["net/stem/weights/input/qat_range"], [X.min(), X.max(), 3, 0], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("native", {"QatLayer": 5}), ("portable", {"Conv2D": 4, "DepthwiseConv2dNative": 1})],
)
def test_summaries_of_inner_tensors_cost_no_second_convolution(backend, expected, native_ops):
    model = Model(clones=[""], updates="in place")
    qat.create_training_graph(model.graph, backend=backend)
    assert model.executed([model.loss, model.summaries], "Conv", "QatLayer") == expected


@pytest.mark.parametrize("training", [True, False])
def test_held_tensors_give_quantized_values(training, tmp_path):
    trained = Model(clones=[""])
    qat.create_training_graph(trained.graph, activation_bits=4)
    train(trained, 2, tmp_path / "model")
    model = Model(clones=[""] if training else None)
    (qat.create_training_graph if training else qat.create_eval_graph)(
        model.graph, activation_bits=4
    )
    with model.session(tmp_path / "model") as session:
        held = session.run(model.held, model.feed())
    for name, value in held.items():
        levels = len(np.unique(value.round(5)))
        assert levels > 500 if name == "inner" else 4 < levels <= 16, name


def test_losses_and_preprocessing_stay_float():
    model = Model(clones=[""])
    plan = qat.create_training_graph(model.graph)
    assert all(row.quantized for row in plan)
    assert {row.path.partition("/")[0] for row in plan} == {"net"}


def test_a_scope_limits_the_rewrite():
    model = Model(clones=["clone_0", "clone_1"])
    for scope in ("net/stem", "net/bare/"):
        plan = qat.experimental_create_training_graph(model.graph, scope=scope)
        assert {row.path for row in plan} == {scope.rstrip("/")}
    values = train(model, 2)
    assert values["net/stem/qat/step"] == values["net/bare/qat/step"] == 2
    with pytest.raises(qat.QatError, match="already"):
        qat.experimental_create_training_graph(model.graph, scope="net/stem")


def test_refusals_leave_the_graph_unchanged():
    def differentiate(model):
        with model.graph.as_default():
            tf.gradients(model.loss, v1.trainable_variables())

    for prepare, options, message in [
        (differentiate, {}, "already has gradients"),
        (lambda model: qat.create_training_graph(model.graph), {}, "already quantized"),
        (lambda model: model.graph.finalize(), {}, "finalized"),
        (lambda model: None, {"scope": "nowhere"}, "nothing to quantize"),
        (lambda model: None, {"rules": [qat.Rule("nowhere")]}, "matches no layer"),
        (lambda model: None, {"weight_bits": 1}, "weight_bits"),
    ]:
        model = Model(clones=[""])
        prepare(model)
        before = model.graph.as_graph_def()
        with pytest.raises(qat.QatError, match=message):
            qat.experimental_create_training_graph(model.graph, **options)
        assert model.graph.as_graph_def() == before


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"weight_bits": 4, "activation_bits": 5, "symmetric": True}], ids=str
)
def test_a_frozen_eval_graph_is_stock_and_equals_its_export(resource, options, tmp_path):
    trained = Model(clones=["clone_0", "clone_1"], resource=resource)
    qat.create_training_graph(trained.graph, **options)
    train(trained, 3, tmp_path / "model")
    model = Model(resource=resource)
    qat.create_eval_graph(model.graph, **options)
    assert not any(op.type.startswith("Qat") for op in model.graph.get_operations())
    with model.session(tmp_path / "model") as session:
        expected = session.run(model.held["logits"], model.feed())
        model.freeze(session, tmp_path / "frozen.pb")
        # As TensorFlow's freeze_graph does.
        tf.graph_util.import_graph_def(model.graph.as_graph_def(add_shapes=True), name="")

    qat.export_frozen(tmp_path / "frozen.pb", tmp_path / "m.tflite", packed=False)
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", 2 * X)[0], expected)
    assert float_operators(tmp_path / "m.tflite") == {"MUL": 1, "QUANTIZE": 1, "DEQUANTIZE": 1}
    qat.export_frozen(
        tmp_path / "frozen.pb", tmp_path / "m.tflite", inputs=["preprocess"], packed=False
    )
    np.testing.assert_array_equal(run_litert(tmp_path / "m.tflite", X)[0], expected)

    for changes, message in [
        ({"outputs": ["nowhere"]}, "no node 'nowhere'"),
        ({"inputs": ["nowhere"]}, "nowhere"),
        ({"outputs": ["logits:1"]}, "no tensor"),
        ({"inputs": ["net/stem/weights"]}, "also depend on images"),
        ({"input_range": [-1, 1e39]}, "input range"),
    ]:
        with pytest.raises(qat.QatError, match=message):
            qat.export_frozen(tmp_path / "frozen.pb", tmp_path / "m.tflite", **changes)


def test_files_that_cannot_be_exported(tmp_path):
    model = Model()
    with model.session() as session:
        model.freeze(session, tmp_path / "float.pb")
    (tmp_path / "cut.pb").write_bytes((tmp_path / "float.pb").read_bytes()[:777])
    qat.create_eval_graph(model.graph)
    (tmp_path / "unfrozen.pb").write_bytes(model.graph.as_graph_def().SerializeToString())
    damaged = (tmp_path / "unfrozen.pb").read_bytes().replace(b'"training":', b'"training"?')
    (tmp_path / "damaged.pb").write_bytes(damaged)
    for name, message in {
        "damaged": "is damaged",
        "float": "no quantized eval graph",
        "cut": "cannot read",
        "none": "cannot read",
        "unfrozen": "freeze it",
    }.items():
        with pytest.raises(qat.QatError, match=message):
            qat.export_frozen(tmp_path / f"{name}.pb", tmp_path / "m.tflite")


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("name", ["logits", "pooled", "inner"])
def test_a_loss_that_is_built_after_the_rewrite_moves_the_ranges(name, backend):
    model = Model(clones=[""])
    qat.create_training_graph(model.graph, backend=backend)
    with model.graph.as_default():
        model.loss = tf.reduce_mean(model.held[name] ** 2)
    assert train(model, 2)["qat/step"] == 2


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_a_validation_tower_neither_runs_in_training_nor_moves_the_ranges(backend):
    def net(x):
        with v1.variable_scope("net", reuse=v1.AUTO_REUSE):
            return tf.nn.conv2d(x, v1.get_variable("weights", [1, 1, 3, 2]), 1, "SAME")

    with tf.Graph().as_default(), v1.Session() as session:
        validation = v1.placeholder(tf.float32, X.shape)
        named = tf.identity(tf.zeros(X.shape), "input")
        outputs = [net(x) for x in (validation, named, tf.constant(X))]
        qat.create_training_graph(backend=backend)
        optimizer = v1.train.GradientDescentOptimizer(0.0)
        steps = [optimizer.minimize(tf.reduce_sum(y)) for y in outputs[1:]]
        session.run(v1.global_variables_initializer())
        session.run(steps, {named: X + 1})
        state = session.run("net/weights/input/qat_range/Read/ReadVariableOp:0")
        np.testing.assert_allclose(state, [X.min(), X.max() + 1, 1, 0], rtol=1e-6)
        assert len(np.unique(session.run(outputs[0], {validation: X}))) <= 256


def test_a_training_graph_survives_a_meta_graph_import_into_a_scope():
    model = Model(clones=["a", "b"])
    qat.create_training_graph(model.graph)
    with model.graph.as_default():
        meta = v1.train.export_meta_graph()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.train.import_meta_graph(meta, import_scope="in")
        loss = graph.get_tensor_by_name(f"in/{model.loss.name}")
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        session.run(step, {"in/images:0": X})
        assert session.run("in/qat/step/Read/ReadVariableOp:0") == 1


def test_other_layers_from_training_to_the_file(tmp_path):
    def build():
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [8, 12, 12, 3], "images")
            first, second, scale, places = (
                v1.get_variable(f"w{i}", shape, initializer=v1.random_normal_initializer(0, 0.3, i))
                for i, shape in enumerate([[3, 3, 3, 4], [2, 2, 2, 4], [4], [10, 10, 1]])
            )
            x = tf.nn.conv2d(tf.transpose(x, [0, 3, 1, 2]), first, 1, "VALID", "NCHW")
            scaled = tf.transpose(x, [0, 2, 3, 1]) * scale
            gated = tf.nn.silu(scaled + places)
            y = tf.nn.conv2d_transpose(gated, second, [8, 20, 20, 2], 2)
            return graph, scaled, tf.identity(y, "output")

    graph, _, y = build()
    plan = qat.create_training_graph(graph)
    assert [row.op for row in plan] == ["conv + scale", "add", "swish", "transposed conv"]
    with graph.as_default(), v1.Session() as session:
        step = v1.train.GradientDescentOptimizer(1e-3).minimize(tf.reduce_mean(y**2))
        session.run(v1.global_variables_initializer())
        session.run(step, {"images:0": X})
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    graph, scaled, y = build()
    qat.create_eval_graph(graph)
    with graph.as_default(), v1.Session() as session:
        qat.restore(session, path)
        held, expected = session.run([scaled, y], {"images:0": X})
        frozen = v1.graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), ["output"]
        )
    assert len(np.unique(held)) <= 256
    (tmp_path / "frozen.pb").write_bytes(frozen.SerializeToString())
    qat.export_frozen(tmp_path / "frozen.pb", tmp_path / "m.tflite")
    step = np.diff(np.unique(expected)).min()
    np.testing.assert_allclose(run_litert(tmp_path / "m.tflite", X)[0], expected, atol=1.01 * step)
