"""DeepLab's own scripts, unmodified. QAT_MODELS_RESEARCH is tensorflow/models/research."""

import os

import numpy as np
import pytest

from tests.helpers import float_operators, run_litert, run_qat, saved_values
from tests.integrations.conftest import SIZE

RESEARCH = os.environ.get("QAT_MODELS_RESEARCH")
pytestmark = pytest.mark.skipif(not RESEARCH, reason="QAT_MODELS_RESEARCH is not set")
CROP = f"{SIZE},{SIZE}"


def run(script, *arguments, launcher=(), fails=False, **flags):
    flags = {
        "model_variant": "mobilenet_v2",
        "depth_multiplier": 0.25,
        "output_stride": 16,
        **flags,
    }
    given = (f"--{name}={value}" for name, value in flags.items())
    return run_qat(
        "run", *launcher, f"deeplab.{script}", *given, *arguments, fails=fails, cwd=RESEARCH
    )


def test_from_a_float_checkpoint_through_two_clones_to_a_tflite_file(data, tmp_path, detection_api):
    def train(folder, steps, **flags):
        flags |= {"train_crop_size": CROP, "train_batch_size": 4, "dataset_dir": data}
        return run("train", train_logdir=tmp_path / folder, training_number_of_steps=steps, **flags)

    train("float", 2)
    assert "nothing would be trained" in train("float", 2, quantize_delay_step=0, fails=True)
    train("train", 2, quantize_delay_step=1, tf_initial_checkpoint=tmp_path / "float/model.ckpt-2")
    train("train", 5, launcher=["--delay=1"], num_clones=2)
    saved = saved_values(tmp_path / "train")
    assert saved["qat/step"] == 5
    assert not any("clone" in name for name in saved)

    read = {"quantize_delay_step": 0, "checkpoint_dir": tmp_path / "train", "dataset_dir": data}
    evaluated = run(
        "eval",
        eval_crop_size=CROP,
        eval_logdir=tmp_path / "eval",
        max_number_of_evaluations=1,
        **read,
    )
    assert "miou_1.0_overall" in evaluated
    run("vis", vis_crop_size=CROP, vis_logdir=tmp_path / "vis", max_number_of_iterations=1, **read)
    assert len(list((tmp_path / "vis").glob("*/*_prediction.png"))) == 4

    crop = [f"--crop_size={SIZE}"] * 2
    frozen, path = tmp_path / "frozen.pb", tmp_path / "model.tflite"
    run(
        "export_model",
        *crop,
        quantize_delay_step=0,
        checkpoint_path=tmp_path / "train/model.ckpt-5",
        export_path=frozen,
    )
    run_qat("export", frozen, "-o", path)
    assert run_litert(path, np.zeros((1, 50, 60, 3), np.uint8))[0].shape[:3] == (1, 50, 60)
    run_qat(
        "export",
        frozen,
        "-o",
        path,
        "--inputs=MobilenetV2/MobilenetV2/input",
        "--outputs=logits/semantic/BiasAdd",
    )
    assert float_operators(path) == {"QUANTIZE": 1, "DEQUANTIZE": 1}
