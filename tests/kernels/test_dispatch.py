"""What is decided once per process: the instruction set, and whether the op loads at all."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qat
from qat.kernels import library

ROOT = Path(__file__).parents[2]
ONEDNN_LIMITS = {"sse2": "SSE41", "avx2": "AVX2", "avx512": "AVX512_CORE"}
TRAIN = """
import keras, numpy as np, qat
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
model = qat.quantize_model(model)
model.compile("sgd", "mse")
model.fit(np.ones([8, 4]), np.ones([8, 2]), verbose=0)
print("predicted", model.predict(np.ones([8, 4]), verbose=0).shape)
"""


def run(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("isa", ONEDNN_LIMITS)
def test_each_instruction_set(isa, native_ops):
    order, best = list(ONEDNN_LIMITS), library.describe()
    if order.index(isa) > order.index(best.split(",")[0]):
        pytest.skip(f"this CPU has no {isa}")
    if best == f"{isa}, float32 forward, float32 backward":
        pytest.skip("the other tests already run on it")
    script = (
        "import sys, pytest; from qat.kernels import library;"
        "status = pytest.main(['-k', 'not raise', 'tests/kernels/test_native.py']);"
        "print(library.describe()); sys.exit(status)"
    )
    result = run("-c", script, QAT_MAX_ISA=isa, ONEDNN_MAX_CPU_ISA=ONEDNN_LIMITS[isa])
    assert result.returncode == 0, result.stdout
    assert f"{isa}, float32 forward, float32 backward" in result.stdout


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (None, "was not compiled"),
        ("native_ops-tensorflow-2.1.0.so", "built for TensorFlow 2.1.0"),
        (library._PATH.name, "does not load"),
    ],
)
def test_without_a_usable_op_training_warns_once_and_goes_on(tmp_path, file, reason, native_ops):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(qat.__file__).parent, tmp_path / "qat", ignore=ignored)
    if file:
        (tmp_path / "qat/kernels" / file).write_bytes(b"not a library")
    result = run("-c", TRAIN, cwd=tmp_path)
    assert "predicted (8, 2)" in result.stdout
    assert result.stderr.count(reason) == 1
    assert "pip install" in result.stderr


def test_importing_changes_nothing_global():
    script = """
import os, sys, qat
assert "tensorflow" not in sys.modules
import tensorflow as tf
before = dict(os.environ)
qat.quantize_model
assert dict(os.environ) == before
assert not {"tf_keras", "tensorflow_model_optimization"} & sys.modules.keys()
assert tf.keras.Model.__module__.startswith("keras.")
"""
    result = run("-c", script)
    assert result.returncode == 0, result.stderr


def test_the_forward_pass_is_the_same_with_any_threads_and_concurrent_calls(native_ops):
    script = """
import hashlib, sys, tensorflow as tf
from concurrent.futures import ThreadPoolExecutor
tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
from qat.kernels.native import Native
from tests.kernels.test_native import LARGE

def digest(case):
    results = case.run(Native(tf.bfloat16))[0]
    return hashlib.sha256(b"".join(results[name].tobytes() for name in sorted(results))).hexdigest()

with ThreadPoolExecutor(int(sys.argv[2])) as callers:
    print(*callers.map(digest, [case for case in LARGE if case.active]))
"""
    results = [run("-c", script, *counts) for counts in (("1", "1"), ("2", "1"), ("16", "4"))]
    assert [result.returncode for result in results] == [0] * 3, results[0].stderr
    assert len({result.stdout for result in results}) == 1
