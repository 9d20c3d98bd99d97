import importlib
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("QAT_TEST_EXAMPLES", 25)),
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Each example traces a graph, so shrinking takes minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(params=["tf_keras", "keras"])
def keras(request):
    """Each Keras version in turn, seeded."""
    module = importlib.import_module(request.param)
    module.utils.set_random_seed(0)
    return module


@pytest.fixture(scope="session")
def native_ops():
    """Skips where the op is not built, but never in CI."""
    from qat.kernels import library

    loaded = library.load()
    if isinstance(loaded, str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(loaded)
