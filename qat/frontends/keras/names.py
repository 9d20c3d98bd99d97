"""Keys for a Keras model's weights, and paths for its ops."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.frontends.keras.versions import version_of
from qat.rewriters.dataflow import producers, reachable
from qat.rewriters.keys import CONSTANT, numbered


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z]{2})", "_", name).lower()


class KerasNames:
    """A weight's key is the classes of the layers that lead to it, as in `conv2d_3/kernel`.

    The number counts siblings of that class. Layer names would not do: Keras numbers them across
    the whole process.
    """

    def __init__(self, model: Any) -> None:
        self._keras, self._model = version_of(model), model
        self._layers: list[tuple[Any, str]] = []
        self._weight_keys: dict[int, str] = {}  # By the id of a variable's handle.
        self._scopes: dict[str, str] = {}
        self._visit(model, "", "", set())

    def _visit(self, layer: Any, key: str, path: str, seen: set[int]) -> None:
        weights: Counter[str] = Counter()
        attributes = {id(value): name for name, value in reversed(vars(layer).items())}
        for weight in self._keras.own_weights(layer):
            own_name = weight.name.rpartition("/")[2].partition(":")[0]
            name = numbered(attributes.get(id(weight), own_name).lstrip("_"), "_", weights)
            for handle in tf_private.handles(self._keras.variable(weight)):
                self._weight_keys.setdefault(id(handle), key + name)
        classes: Counter[str] = Counter()
        for child in self._keras.children(layer):
            if id(child) not in seen:
                seen.add(id(child))
                self._layers.append((child, path + child.name))
                name = numbered(_snake_case(type(child).__name__), "_", classes)
                self._visit(child, f"{key}{name}/", f"{path}{child.name}/", seen)

    def layers_with_kernels(self) -> list[tuple[Any, str]]:
        """With their paths."""
        own = self._keras.own_weights
        return [pair for pair in self._layers if any(len(w.shape) > 1 for w in own(pair[0]))]

    def weight_key(self, kernel: tf.Tensor) -> str:
        for op in reachable([kernel.op], producers):
            if op.type == "Placeholder":
                handle = tf_private.captured(op.outputs[0])
                if id(handle) in self._weight_keys:
                    return self._weight_keys[id(handle)]
        return CONSTANT

    def path(self, op: tf.Operation) -> str:
        scope = op.name
        while scope and scope not in self._scopes:
            scope = scope.rpartition("/")[0]
        return self._scopes.get(scope, self._model.name)

    @contextlib.contextmanager
    def watching_calls(self) -> Iterator[None]:
        """Learns which layer opens which name scope; the scopes' names alone are ambiguous."""

        def watched(call: Any, path: str) -> Any:
            @tf_private.not_autographed
            @functools.wraps(call)
            def noting_scope(*args: Any, **kwargs: Any) -> Any:
                self._scopes.setdefault(tf.get_current_name_scope(), path)
                return tf_private.autographed(call)(*args, **kwargs)

            return noting_scope

        overridden = [(layer, vars(layer).get("call")) for layer, _ in self._layers]
        for layer, path in self._layers:
            vars(layer)["call"] = watched(layer.call, path)
        try:
            yield
        finally:
            for layer, call in overridden:
                del vars(layer)["call"]
                if call:
                    vars(layer)["call"] = call
