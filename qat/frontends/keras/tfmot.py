"""Takes a model out of tensorflow-model-optimization's wrappers, with what they know."""

import re
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qat.config import Config, Rule
from qat.errors import QatError
from qat.frontends.keras.copying import custom_objects
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Program
from qat.ranges import TRAINING_RATE

_MARKS = ("QuantizeAnnotate", "QuantizeWrapper", "QuantizeWrapperV2")
_WRAPPERS = (*_MARKS, "QuantizeLayer", "PruneLowMagnitude")
_LOW_END = re.compile(r"(.*activation|output|.*quantize_layer.*)_min")


def _kind(layer: Any) -> str:
    theirs = type(layer).__module__.startswith("tensorflow_model_optimization.")
    return type(layer).__name__ if theirs and type(layer).__name__ in _WRAPPERS else ""


def _by_name(layer: Any) -> dict[str, Any]:
    return {weight.name.rpartition("/")[2].partition(":")[0]: weight for weight in layer.weights}


@dataclass(eq=False)
class Imported:
    model: Any
    marks: list[str] = field(default_factory=list)  # The names of the only layers to quantize.
    # By layer: its range before its activation, where tfmot has one, and its last one.
    ranges: dict[str, list[tuple[float, float]]] = field(default_factory=dict)

    def with_marks(self, config: Config) -> Config:
        if not self.marks:
            return config
        unmarked = rf"^(?!(.*/)?({'|'.join(map(re.escape, self.marks))})(/|$))"
        return config.with_options(rules=[Rule(unmarked, skip=True), *config.rules])

    def write_ranges(self, program: Program) -> None:
        traced = program.wrapped()[1]
        entering = {tensor.name: key for tensor, key, _ in traced.plan.entrances}
        states = {}
        for layer in traced.plan.layers:
            match = layer.match
            found = self.ranges.get(traced.names.path(match.ops[-1]).rpartition("/")[2])
            key = entering.get(match.inputs[0].name) if match.kind == "identity" else layer.key
            if found and key and key in program.ranges.variables:
                low, high = found[0 if hasattr(match.detail, "kernel") else -1]
                states[key] = [min(low, 0), max(high, 0), 1 / TRAINING_RATE, 0]
        if states:
            program.ranges.write(list(states), tf.constant(list(states.values()), tf.float32))

    def _note(self, wrapper: Any, name: str) -> None:
        weights = _by_name(wrapper)
        lows = sorted(filter(_LOW_END.fullmatch, weights), key=lambda low: "pre_" not in low)
        if lows:
            ends = [(weights[low], weights[low.removesuffix("min") + "max"]) for low in lows]
            self.ranges[name] = [(float(low), float(high)) for low, high in ends]
        if _kind(wrapper) != "PruneLowMagnitude":
            self.marks.append(name)

    def _plain(self, layer: Any, pairs: list[tuple[Any, Any]]) -> Any:
        keras = version_of(layer).module
        if isinstance(layer, keras.Model):
            return keras.models.clone_model(layer, clone_function=lambda x: self._plain(x, pairs))
        inner = layer
        while _kind(inner) and hasattr(inner, "layer"):
            if _kind(inner) == "QuantizeAnnotate" and inner.quantize_config is not None:
                raise QatError(
                    f"{inner.layer.name} has a QuantizeConfig, which qat cannot follow; mark it "
                    "without one, and give its widths in a qat.Rule"
                )
            inner = inner.layer
        if _kind(layer):
            self._note(layer, inner.name)
        if _kind(inner) == "QuantizeLayer":
            return keras.layers.Identity(name=inner.name)
        config = inner.get_config()
        for replaced in getattr(layer, "_quantize_activations", ())[:1]:
            is_no_op = type(replaced.activation).__name__ == "NoOpActivation"
            config["activation"] = None if is_no_op else replaced.activation
        if "NoOpActivation" in str(config.get("activation")):
            config["activation"] = None
        pairs.append((layer, type(inner).from_config(config)))
        return pairs[-1][1]


def unwrapped(model: Any, in_place: bool) -> Imported:
    """A plain copy of a model that has tfmot's layers. Any other model comes back as it is."""
    keras = version_of(model)
    if not any(map(_kind, keras.walk(model))):
        return Imported(model)
    if in_place or not model.built or not model._is_graph_network:
        raise QatError(
            "qat takes tfmot's layers out of a copy, so it needs a built Sequential or functional "
            "model, and no in_place; in any other model, choose the layers with qat.Rule"
        )
    imported, pairs = Imported(model), list[tuple[Any, Any]]()
    with keras.module.utils.custom_object_scope(custom_objects(model)):
        imported.model = imported._plain(model, pairs)
    for theirs, ours in pairs:
        if not _kind(theirs):
            ours.set_weights(theirs.get_weights())
            continue
        weights = _by_name(theirs)
        masks = {id(weight): mask for weight, mask, _ in getattr(theirs, "pruning_vars", ())}
        inner_weights = theirs.layer.weights
        # A quantizing wrapper takes the kernel away from its layer, so there only names can tell.
        in_order = len(inner_weights) == len(ours.weights) and "Wrapper" not in _kind(theirs)
        sources = inner_weights if in_order else [weights[name] for name in _by_name(ours)]
        for weight, source in zip(ours.weights, sources, strict=True):
            weight.assign(source * masks[id(source)] if id(source) in masks else source)
    return imported
