import importlib.util
import os

import pytest

from benchmarks import scenes
from qat.demo.datasets import digits

SIZE = 65


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    items, labels = digits().train
    some = labels < scenes.CLASSES
    composed = scenes.compose(items[some], labels[some], 12, SIZE, seed=0)
    folder = tmp_path_factory.mktemp("scenes")
    scenes.write_data_set(folder, composed[:8], composed[8:])
    return folder


@pytest.fixture
def detection_api():
    """Skips where it is not installed, but never in CI."""
    if importlib.util.find_spec("object_detection") is None:
        reason = "the Object Detection API is not installed; see docs/testing.md"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
