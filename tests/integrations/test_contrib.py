"""A checkpoint of the real contrib. QAT_TF1_PYTHON is a Python that has TensorFlow 1.15."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import run_qat, saved_values

PYTHON = os.environ.get("QAT_TF1_PYTHON")
SCRIPT = Path(__file__).with_name("contrib_net.py")


@pytest.mark.skipif(not PYTHON, reason="QAT_TF1_PYTHON is not set")
def test_two_clones_restore_evaluate_and_convert(tmp_path):
    old, new = tmp_path / "old/model", tmp_path / "new/model"
    subprocess.run(
        [PYTHON, SCRIPT, "train", old], check=True, env=os.environ | {"TF2_BEHAVIOR": "0"}
    )
    before = {path: path.read_bytes() for path in old.parent.iterdir()}
    assert "had no range for: 1" in run_qat("checkpoint", old, new)  # The input.
    assert "exists" in run_qat("checkpoint", old, old, fails=True)
    assert {path: path.read_bytes() for path in old.parent.iterdir()} == before
    theirs, ours = saved_values(old), saved_values(new)
    assert not any("clone" in name or "_quant" in name for name in ours)
    highs = [
        theirs[f"clone_{clone}/net/block/post_activation_bypass_quant/max"] for clone in range(2)
    ]
    assert ours["net/block/project/weights/add/qat_range"][1] == max(highs)

    results = []
    for checkpoint in (old, new):
        run_qat("run", SCRIPT, "evaluate", checkpoint, tmp_path / "logits.npy")
        results.append(np.load(tmp_path / "logits.npy"))
    np.testing.assert_array_equal(*results)
    floats, quantized = results[0]
    assert len(np.unique(quantized)) <= 256
    assert np.linalg.norm(quantized - floats) < 0.05 * np.linalg.norm(floats)
