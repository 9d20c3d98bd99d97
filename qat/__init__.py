"""Quantization-aware training for TensorFlow.

The public names load on first use, so importing `qat` does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qat.config import Config, Rule
from qat.errors import QatError

if TYPE_CHECKING:
    from qat.api import (
        calibrate,
        create_eval_graph,
        create_training_graph,
        experimental_create_eval_graph,
        experimental_create_training_graph,
        export,
        export_frozen,
        load_model,
        plan,
        quantize_function,
        quantize_model,
        restore,
        strip,
        tensorboard_callback,
    )

__all__ = [
    "Config",
    "QatError",
    "Rule",
    "calibrate",
    "create_eval_graph",
    "create_training_graph",
    "experimental_create_eval_graph",
    "experimental_create_training_graph",
    "export",
    "export_frozen",
    "load_model",
    "plan",
    "quantize_function",
    "quantize_model",
    "restore",
    "strip",
    "tensorboard_callback",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("qat.api"), name)
    raise AttributeError(f"module 'qat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
