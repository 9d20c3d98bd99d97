"""Replicas need devices that are set up before TensorFlow starts, so each test is a process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import qat
from tests.helpers import images, network, ranges

ROOT = Path(__file__).parents[2]


def synchronized_net(keras):
    def body(L, x):
        x = L.BatchNormalization(synchronized=True, momentum=0.5)(L.Conv2D(4, 3)(x))
        return L.Dense(2)(L.GlobalAveragePooling2D()(L.ReLU()(x)))

    keras.utils.set_random_seed(0)
    return network(keras, body)


def train(keras, strategy):
    """Three steps on one global batch. Keras 3's `fit` takes no multi-worker strategy."""
    with strategy.scope():
        model = qat.quantize_model(synchronized_net(keras), gradient_dtype="float32")
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(model.trainable_weights)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x, training=True) - 1) ** 2) / len(images())
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    parts = np.split(images(), strategy.num_replicas_in_sync)
    x = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(parts[context.replica_id_in_sync_group])
    )
    run = tf.function(lambda: strategy.run(step, (x,)))
    for _ in range(3):
        run()
    return model


WORKER = """
import sys, tensorflow as tf, {keras} as keras
from tests.frontends.test_distributed import train
model = train(keras, tf.distribute.MultiWorkerMirroredStrategy())
model.save_weights(sys.argv[1])
"""


def test_two_workers_train_as_one_process_does(keras, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in (a, b)]}
    paths = [str(tmp_path / f"{index}.weights.h5") for index in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER.format(keras=keras.__name__), path],
            cwd=ROOT,
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": i}}
                )
            },
        )
        for i, path in enumerate(paths)
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    first, second = (qat.quantize_model(synchronized_net(keras)) for _ in paths)
    first.load_weights(paths[0])
    second.load_weights(paths[1])
    np.testing.assert_equal(first.get_weights(), second.get_weights())
    alone = train(keras, tf.distribute.get_strategy())
    assert int(first.qat_step) == 3
    for key, state in ranges(alone).items():
        np.testing.assert_allclose(ranges(first)[key], state, rtol=0.02, atol=0.01)
    np.testing.assert_allclose(
        first.layers[2].moving_variance, alone.layers[2].moving_variance, 0.01
    )


def test_a_checkpoint_of_two_replicas_loads_into_three_and_one(keras, tmp_path):
    script = f"""
import numpy as np, tensorflow as tf, {keras.__name__} as keras, qat
from tests.helpers import fit, images, ranges, run_litert
from tests.frontends.test_distributed import synchronized_net
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
tf.config.experimental.enable_op_determinism()

def copies(model):
    weights = model.qat_ranges.values()
    return np.array([[copy.numpy() for copy in getattr(w, "_value", w).values] for w in weights])

def trained():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = qat.quantize_model(synchronized_net(keras))
        fit(model, images(), steps=3)
    return model

model = trained()
np.testing.assert_equal(trained().get_weights(), model.get_weights())
assert model.qat_step.numpy() == 3
assert (copies(model) == copies(model)[:, :1]).all()
state = ranges(model)["conv2d/kernel/input"]
np.testing.assert_allclose(state[:2], [images().min(), images().max()], rtol=1e-6)
path = tf.train.Checkpoint(model=model).save("{tmp_path}/checkpoint")
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"]).scope():
    three = qat.quantize_model(synchronized_net(keras))
one = qat.quantize_model(synchronized_net(keras))
for other in three, one:
    tf.train.Checkpoint(model=other).restore(path).expect_partial()
    np.testing.assert_equal(ranges(other), ranges(model))
assert (copies(three) == copies(model)[:, :1]).all()
qat.calibrate(model, images())
qat.export(model, "{tmp_path}/m.tflite")
np.testing.assert_array_equal(run_litert("{tmp_path}/m.tflite", images())[0], model(images()))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
