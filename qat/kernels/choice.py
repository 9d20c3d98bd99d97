"""Picks the backend for the graph that is being traced."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.kernels import library
from qat.kernels.interface import Backend
from qat.kernels.native import Native
from qat.kernels.portable import Portable


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"qat is using its slower, portable backend: {reason}", stacklevel=2)


_stock_only = contextvars.ContextVar("stock_only", default=False)


@contextlib.contextmanager
def stock_ops_only(wanted: bool = True) -> Iterator[None]:
    token = _stock_only.set(wanted or _stock_only.get())
    try:
        yield
    finally:
        _stock_only.reset(token)


def choose_backend(config: Config, device: str = "") -> Backend:
    """`device` is that of the ops being replaced. Ops end up on a GPU only if there is one."""
    # A saved model must load without qat, and XLA cannot compile the native op.
    saving = _stock_only.get() or tf_private.is_saving()
    if config.backend == "portable" or config.is_wide or saving or tf_private.is_compiling():
        return Portable()
    on_cpu = tf.DeviceSpec.from_string(device).device_type == "CPU"
    if config.backend == "auto" and not on_cpu and tf.config.get_visible_devices("GPU"):
        return Portable()
    loaded = library.load()
    if not isinstance(loaded, str):
        return Native(config.gradient_dtype)
    if config.backend == "native":
        raise QatError(f"backend is 'native', but {loaded}")
    _warn_once(loaded)
    return Portable()


def describe_backend() -> str:
    """What the default options run on here."""
    native = isinstance(choose_backend(Config()), Native)
    return f"native ({library.describe()})" if native else "portable"
