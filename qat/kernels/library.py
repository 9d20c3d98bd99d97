"""Finds and loads the compiled ops."""

import ctypes
import functools
import platform
from pathlib import Path
from types import ModuleType

import tensorflow as tf

_FOLDER = Path(__file__).parent
_PATH = _FOLDER / f"native_ops-tensorflow-{tf.__version__}.so"
_REBUILD = (
    "With g++ installed, rebuild it in qat's source folder: "
    "pip install setuptools wheel && "
    "pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir ."
)


@functools.cache
def load() -> ModuleType | str:
    """The ops, or why there are none and what to do about it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the native op needs Linux on x86-64. Pass backend='portable' on this platform."
    if not _PATH.exists():
        # Loading a library that was built for another TensorFlow can crash the process.
        others = [path.stem.rpartition("-")[2] for path in _FOLDER.glob("native_ops-*.so")]
        if not others:
            return f"the native op was not compiled when qat was installed. {_REBUILD}"
        built_for = f"built for TensorFlow {others[0]}, not {tf.__version__}"
        return f"the native op was {built_for}. {_REBUILD}"
    try:
        return tf.load_op_library(str(_PATH))
    except tf.errors.OpError as error:
        return f"the native op does not load ({error.message}). {_REBUILD}"


def describe() -> str:
    """The instruction set and the convolutions' arithmetic that the loaded ops use here."""
    function = ctypes.CDLL(str(_PATH)).QatDescribe
    function.restype = ctypes.c_char_p
    return function().decode()
