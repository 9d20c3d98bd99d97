"""The names that TF1-era scripts import, and what stands behind each under `qat run`."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import tensorflow as tf

from qat.errors import QatError

_HERE, _TF = "qat.integrations", "tensorflow.python"

# A name, and the module or "module:attribute" that it stands for.
ALIASES = {
    "tensorflow.contrib.quantize": "qat",
    "tensorflow.contrib.quantize.python.graph_matcher": f"{_HERE}.graph_matcher",
    "tensorflow.contrib.slim": "tf_slim",
    "tensorflow.contrib.slim.nets.resnet_utils": "tf_slim.nets.resnet_utils",
    "tensorflow.contrib.layers": "tf_slim.layers",
    "tensorflow.contrib.layers.python.layers.layers": "tf_slim.layers.layers",
    "tensorflow.contrib.layers.python.layers.utils": "tf_slim.layers.utils",
    "tensorflow.contrib.framework": "tf_slim",
    "tensorflow.contrib.metrics": "tf_slim.metrics",
    "tensorflow.contrib.training": "tf_slim.training.evaluation",
    "tensorflow.contrib.training.HParams": "types:SimpleNamespace",
    "tensorflow.contrib.opt.MovingAverageOptimizer": f"{_HERE}.stand_ins:MovingAverageOptimizer",
    "tensorflow.contrib.tfprof.ProfileContext": f"{_HERE}.stand_ins:profile_context",
    "tensorflow.contrib.tfprof.model_analyzer": f"{_HERE}.stand_ins:ModelAnalyzer",
    "tensorflow.tools.graph_transforms.TransformGraph": f"{_HERE}.stand_ins:transform_graph",
    f"{_TF}.ops.control_flow_ops.case": "tensorflow.compat.v1:case",
    f"{_TF}.ops.control_flow_ops.cond": "tensorflow.compat.v1:cond",
    f"{_TF}.ops.array_ops.stack": "tensorflow:stack",
    f"{_TF}.ops.array_ops.unstack": "tensorflow:unstack",
    f"{_TF}.framework.ops.Tensor": "tensorflow:Tensor",
    f"{_TF}.framework.ops.IndexedSlices": "tensorflow:IndexedSlices",
    "tf_keras.legacy_tf_layers": "tf_keras.src.legacy_tf_layers",
    "tf_keras.legacy_tf_layers.normalization": "tf_keras.src.legacy_tf_layers.normalization",
    "numpy.int": "builtins:int",
    "numpy.float": "builtins:float",
    "numpy.NaN": "math:nan",
}
# Anything else under these can be imported, and raises when it is used.
REMOVED = (
    "tensorflow.contrib",
    "tensorflow.tools.graph_transforms",
    "tensorflow.estimator",
    "tensorflow.compat.v1.estimator",
    "tensorflow.compat.v2.estimator",
    "tf_keras.legacy_tf_layers",
)
# The same goes for these packages, unless they are installed. Only some models need them.
OPTIONAL = ("official", "tensorflow_io", "tensorflow_addons", "lvis")


def _resolve(target: str) -> Any:
    module, _, attribute = target.partition(":")
    found = importlib.import_module(module)
    return getattr(found, attribute) if attribute else found


class _Missing(type):
    """A class, so that a script can name it as a base. Calling it, or such a subclass, raises."""

    missing: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _missing(f"{cls.missing}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        package = cls.missing.partition(".")[0]
        cure = f"install {package}" if package in OPTIONAL else "`qat run` does not supply it"
        raise QatError(f"the script uses {cls.missing}, which is not there; {cure}")

    def __bool__(cls) -> bool:
        return cls()


def _missing(name: str) -> Any:
    return _Missing(name.rpartition(".")[2], (), {"missing": name})


class _Alias(ModuleType):
    """Looks a name up in the table, then in the module that this one stands for."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        full_name = f"{self.__name__}.{name}"
        if ":" in ALIASES.get(full_name, ""):
            return _resolve(ALIASES[full_name])
        if any(f"{alias}.".startswith(f"{full_name}.") for alias in ALIASES):
            return importlib.import_module(full_name)
        behind = _resolve(ALIASES[self.__name__]) if self.__name__ in ALIASES else None
        return getattr(behind, name) if hasattr(behind, name) else _missing(full_name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots: tuple[str, ...]) -> None:
        self._prefixes = tuple(f"{root}." for root in roots)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if f"{name}.".startswith(self._prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code of its own."""


class _Version1(ModuleType):
    """What `import tensorflow as tf` gives a TF1 script."""

    def __getattr__(self, name: str) -> Any:
        legacy = not name.startswith("__") and hasattr(tf.compat.v1, name)
        return getattr(tf.compat.v1 if legacy else tf, name)


def install(tf2: bool) -> None:
    roots = (*REMOVED, *(name for name in OPTIONAL if importlib.util.find_spec(name) is None))
    sys.meta_path.insert(0, _Finder(roots))
    for root in roots:
        importlib.import_module(root)
    tf.compat.v1.estimator = tf.compat.v2.estimator = tf.estimator
    for name, target in ALIASES.items():
        parent, _, attribute = name.rpartition(".")
        if ":" in target and not isinstance(module := importlib.import_module(parent), _Alias):
            setattr(module, attribute, _resolve(target))
    if tf2:
        sys.modules["keras"] = importlib.import_module("tf_keras")
        return
    tf.compat.v1.disable_v2_behavior()
    legacy = _Version1("tensorflow")
    legacy.__spec__ = tf.__spec__
    sys.modules["tensorflow"] = legacy
