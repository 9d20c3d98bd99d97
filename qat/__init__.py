"""Quantization-aware training for TensorFlow.

The public names load on first use, so importing `qat` does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qat.config import Config, Rule
from qat.errors import QatError
from qat.preprocessing import Preprocessing

if TYPE_CHECKING:
    from qat.api import (
        calibrate,
        choose_widths,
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
    from qat.file_api import inspect, ops, quantize, report

_ON_FILES = ("inspect", "ops", "quantize", "report")
__all__ = [
    "Config",
    "Preprocessing",
    "QatError",
    "Rule",
    "calibrate",
    "choose_widths",
    "create_eval_graph",
    "create_training_graph",
    "experimental_create_eval_graph",
    "experimental_create_training_graph",
    "export",
    "export_frozen",
    "inspect",
    "load_model",
    "ops",
    "plan",
    "quantize",
    "quantize_function",
    "quantize_model",
    "report",
    "restore",
    "strip",
    "tensorboard_callback",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(
            importlib.import_module("qat.file_api" if name in _ON_FILES else "qat.api"), name
        )
    raise AttributeError(f"module 'qat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
