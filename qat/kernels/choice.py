"""Picks the backend for an op in the graph that is being traced."""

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
from qat.kernels.portable import Portable, Xla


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


def runs_on_cpu(device: str) -> bool:
    """An op with no device goes to a GPU, if there is one."""
    kind = tf.DeviceSpec.from_string(device).device_type
    return kind == "CPU" or (kind is None and not tf.config.get_visible_devices("GPU"))


def choose_backend(
    config: Config, on_cpu: bool = True, fixed_sizes: bool = True, exact_floats: bool = False
) -> Backend:
    """XLA compiles once for each shape, so it is used only on images of `fixed_sizes`.

    With `exact_floats`, values that are not rounded keep all their precision.
    """
    if (
        _stock_only.get() or tf_private.is_saving()
    ):  # A saved model must load anywhere, without qat.
        return Portable()
    dtype = tf.as_dtype(config.gradient_dtype)
    narrow = dtype == tf.bfloat16 and not (exact_floats or config.delay or config.is_wide)
    if tf_private.is_compiling():
        return Portable(Xla.CALLER, dtype, narrow)
    if config.backend == "native" or (config.backend == "auto" and on_cpu and not config.is_wide):
        loaded = library.load()
        if not isinstance(loaded, str):
            return Native(dtype, narrow)
        if config.backend == "native":
            raise QatError(f"backend is 'native', but {loaded}")
        _warn_once(loaded)
    xla = Xla.ELEMENTWISE if on_cpu else Xla.EACH_OP
    return Portable(
        xla if fixed_sizes and tf.test.is_built_with_xla() else Xla.NOTHING, dtype, narrow
    )


def describe_backend() -> str:
    """What the default options run on here."""
    native = isinstance(choose_backend(Config(), runs_on_cpu("")), Native)
    return f"native ({library.describe()})" if native else "portable"
