"""What `qat` knows about a quantized Keras model, beyond the float model."""

import functools
import inspect
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from qat.config import Config
from qat.errors import QatError
from qat.frontends import region
from qat.frontends.discovery import discover, traced_apart
from qat.frontends.keras.calls import detached
from qat.frontends.keras.names import KerasNames
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Traced
from qat.frontends.signatures import as_arguments, input_specs, named_outputs, zeros_for
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.keys import START
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan

CALL = ""  # The entry point that is the model itself.


def target_of(model: Any, entry: str) -> Any:
    """The layer or the method that an entry point names."""
    try:
        target = operator.attrgetter(entry)(model) if entry else model
    except AttributeError:
        target = None
    if not callable(target):
        raise QatError(f"the entry point {entry!r} is no layer or method of the model")
    return target


def is_layer(model: Any, target: Any) -> bool:
    return isinstance(target, version_of(model).module.layers.Layer)


def entry_specs(model: Any, example: Any, entry_points: Any) -> dict[str, Any]:
    """Named TensorSpecs for each entry point, from the examples or from the layers themselves."""
    if isinstance(entry_points, str):
        entry_points = [entry_points]
    named = entry_points if isinstance(entry_points, Mapping) else dict.fromkeys(entry_points or ())
    specs = {}
    for entry, given in {CALL: example, **named}.items():
        target = target_of(model, entry)
        own = version_of(model).input_structure(target) if is_layer(model, target) else None
        if given is not None or own is not None:
            specs[entry] = input_specs(own if given is None else given, given is not None)
        elif entry or not named:
            cure = f"entry_points={{{entry!r}: images}}" if entry else "inputs=images"
            raise QatError(
                f"{entry or 'the model'} does not know the shape of its inputs. Pass a batch or "
                f"its tf.TensorSpec, as in qat.quantize_model(model, {cure})"
            )
    return specs


@dataclass(eq=False)
class State:
    config: Config
    entries: dict[str, Any]  # The input specs of each entry point.
    paths: dict[str, str] = field(default_factory=dict)  # Of the layers, by key.
    range_keys: list[str] = field(default_factory=list)
    traces: dict[Any, Any] = field(default_factory=dict)  # For eager callers.
    teacher: Any = None
    calls: int = 0
    steps_call_model: bool = False

    def _run(self, model: Any, entry: str, inputs: Sequence[tf.Tensor], training: bool) -> Any:
        target, specs = target_of(model, entry), self.entries[entry]
        if is_layer(model, target):
            return target(tf.nest.pack_sequence_as(specs, list(inputs)), training=training)
        takes_mode = "training" in inspect.signature(target).parameters
        return target(*as_arguments(specs, inputs), **{"training": training} if takes_mode else {})

    def _call(
        self, model: Any, entry: str, inputs: Sequence[tf.Tensor], training: bool
    ) -> tuple[region.Results, Dataflow]:
        run = functools.partial(self._run, model, entry, inputs, training)
        return region.trace(functools.partial(detached, model, run), inputs)[:2]

    def build(self, model: Any) -> None:
        """Makes a float model create its weights."""
        for entry, specs in self.entries.items():
            if not getattr(target_of(model, entry), "built", False):
                self._run(model, entry, tf.nest.flatten(zeros_for(specs)), False)

    def plan(self, entry: str, flow: Dataflow, names: KerasNames) -> Plan:
        return make_plan(
            flow, self.config, names, self.paths, ".".join(filter(None, (entry, START)))
        )

    def trace(
        self, model: Any, entry: str, inputs: Sequence[tf.Tensor], training: bool = False
    ) -> Traced:
        """Adds the float `model` to the current graph, and plans it."""
        names = KerasNames(model)
        with names.watching_calls():
            results, flow = self._call(model, entry, inputs, training)
        defaults = getattr(target_of(model, entry), "output_names", None) or ()
        outputs = named_outputs(results.outputs, defaults)
        return Traced(self.plan(entry, flow, names), outputs, names=names)

    def fingerprint(self, model: Any) -> Counter[object]:
        """The ops and float constants of the float `model`'s inference, in no order."""
        found: Counter[object] = Counter()
        for entry, specs in self.entries.items():
            call = functools.partial(self._call, model, entry, training=False)
            for op in traced_apart(call, specs)[1].ops:
                is_value = op.type == "Const" and op.outputs[0].dtype.is_floating
                found[op.get_attr("value").SerializeToString() if is_value else op.type] += 1
        return found

    def discover(self, model: Any, given: Config) -> None:
        """`given` has only the user's own rules, each of which must match a layer."""

        def plan(entry: str, inputs: Any, training: bool, known_paths: dict[str, str]) -> Plan:
            return replace(self, paths=known_paths).trace(model, entry, inputs, training).plan

        entries = [(functools.partial(plan, entry), specs) for entry, specs in self.entries.items()]
        unreached = [path for _, path in KerasNames(model).layers_with_kernels()]
        self.paths, self.range_keys = discover(given, entries, unreached)
