import gzip
import re
import struct

import numpy as np
import pytest

import qat
from qat.demo.datasets import mnist_format
from tests.helpers import run_qat


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


IMAGES = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
LABELS = np.array([2, 0, 1], np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(IMAGES[:2]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[:2]))
    return tmp_path


def test_the_demo_learns_the_digits_on_the_native_op(native_ops):
    output = run_qat("demo")
    *accuracies, agreement = map(float, re.findall(r"([\d.]+)%", output))
    assert len(accuracies) == 3
    assert min(accuracies) > 95
    assert agreement > 99.5
    assert "Backend: native" in output


def test_mnist_files_packed_or_not(folder):
    train, test = mnist_format(folder)
    np.testing.assert_allclose(train.images[..., 0] * 255, IMAGES, atol=1e-4)
    assert test.labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES), mtime=0)[:30], "no complete"),
        ("t10k-images.idx3-ubyte", idx(IMAGES)[:-1], "no complete"),
        ("t10k-images.idx3-ubyte", b"<html>", "does not start like one"),
        ("t10k-images.idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12, "above the limit"),
        ("t10k-images.idx3-ubyte", idx(IMAGES), "3 t10k images but 2 labels"),
        ("t10k-images.idx3-ubyte", idx(IMAGES[:2, 1:]), "differ in size"),
    ],
    ids=range(6),
)
def test_broken_mnist_files(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(qat.QatError, match=message):
        mnist_format(folder)


def test_an_error_is_one_line(tmp_path):
    output = run_qat("demo", "--data", tmp_path, fails=True)
    assert (
        output == f"qat: {tmp_path} has no train-images-idx3-ubyte or train-images-idx3-ubyte.gz\n"
    )
