"""The Object Detection API's own scripts, unmodified."""

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.scenes import ssd_pipeline
from qat.frontends.graph.graph_defs import read_proto
from tests.helpers import float_operators, images, run_litert, run_qat, saved_values
from tests.integrations.conftest import SIZE

pytestmark = pytest.mark.usefixtures("detection_api", "native_ops")
NARROW = "delay: 1 weight_bits: 6 activation_bits: 7 symmetric: true"
# The trainer only knows GPUs, so this gives it two logical CPUs, with no soft placement.
ON_TWO_DEVICES = """
import runpy
import tensorflow.compat.v1 as tf
from deployment import model_deploy
from object_detection.legacy import trainer

class TwoDevices:
    def __getattr__(self, name):
        return getattr(tf, name)

    def ConfigProto(self, **ignored):
        return tf.ConfigProto(device_count={"CPU": 2})

trainer.tf = TwoDevices()
model_deploy.DeploymentConfig.clone_device = lambda self, index: f"/device:CPU:{index}"
runpy.run_module("object_detection.legacy.train", run_name="__main__", alter_sys=True)
"""


def run(script, fails=False, **flags):
    given = (f"--{name}={value}" for name, value in flags.items())
    return run_qat("run", f"object_detection.{script}", *given, fails=fails)


@pytest.fixture
def pipeline(data, tmp_path):
    def write(name, steps, **options):
        (tmp_path / name).write_text(ssd_pipeline(data, SIZE, steps, **options))
        return {"pipeline_config_path": tmp_path / name}

    return write


def assert_detects(path):
    boxes, _, scores, count = run_litert(path, images(1, (SIZE, SIZE, 3)))
    assert boxes.shape == (1, 10, 4)
    assert count[0] > 0
    assert 0 < scores[0, 0] < 1
    assert float_operators(path) == {"QUANTIZE": 1, "DEQUANTIZE": 2, "LOGISTIC": 1, "CUSTOM": 1}


def test_from_a_float_checkpoint_through_two_clones_to_a_tflite_file(pipeline, tmp_path):
    train = {"train_dir": tmp_path / "train"}
    run("legacy.train", **pipeline("float", 2, moving_averages=True), **train)
    finished = pipeline("finished", 2, quantization=NARROW)
    assert "nothing would be trained" in run("legacy.train", fails=True, **finished, **train)

    config = pipeline("quantized", 6, moving_averages=True, quantization=NARROW)
    evaluate = {"checkpoint_dir": tmp_path / "train", "eval_dir": tmp_path / "eval"}
    assert "has no range" in run("legacy.eval", fails=True, **config, **evaluate)
    (tmp_path / "two_devices.py").write_text(ON_TWO_DEVICES)
    given = (f"--{name}={value}" for name, value in (config | train).items())
    log = run_qat("run", tmp_path / "two_devices.py", "--num_clones=2", *given)
    assert "ranges start fresh" in log
    graph = read_proto(tmp_path / "train/graph.pbtxt", tf.compat.v1.GraphDef())
    devices = {node.device for node in graph.node if node.op == "QatLayer"}
    assert devices == {"/device:CPU:0", "/device:CPU:1"}
    saved = saved_values(tmp_path / "train")
    assert saved["qat/step"] == 4
    assert b'"weight_bits": 6' in saved["qat/widths"][0]
    assert not any("clone" in name for name in saved)
    assert "mAP" in run("legacy.eval", **config, **evaluate)

    export = {"trained_checkpoint_prefix": tmp_path / "train/model.ckpt-6", **config}
    run("export_inference_graph", output_directory=tmp_path / "inference", **export)
    assert b"qat/plan" in (tmp_path / "inference/frozen_inference_graph.pb").read_bytes()
    run("export_tflite_ssd_graph", output_directory=tmp_path, **export)
    run_qat("export", tmp_path / "tflite_graph.pb", "-o", tmp_path / "model.tflite")
    assert_detects(tmp_path / "model.tflite")


def test_the_tf2_trainer_honours_the_block(pipeline, tmp_path):
    options = {"extractor": "ssd_mobilenet_v1_keras", "quantization": NARROW}
    config = pipeline("quantized", 100, **options)
    run("model_main_tf2", model_dir=tmp_path / "train", checkpoint_every_n=100, **config)
    saved = saved_values(tmp_path / "train")
    assert saved["model/qat/step/.ATTRIBUTES/VARIABLE_VALUE"] == 100
    assert all(np.ptp(state[:2]) > 0 for name, state in saved.items() if "kernel.relu" in name)

    evaluate = {
        "model_dir": tmp_path / "train",
        "checkpoint_dir": tmp_path / "train",
        "eval_timeout": 1,
    }
    assert "mAP" in run("model_main_tf2", **config, **evaluate)
    export = {"trained_checkpoint_dir": tmp_path / "train", "output_directory": tmp_path}
    other = pipeline("other", 100, **options | {"quantization": "delay: 1"})
    assert "was trained with" in run("export_tflite_graph_tf2", fails=True, **other, **export)
    run("export_tflite_graph_tf2", **config, **export)
    assert_detects(tmp_path / "model.tflite")
