"""What `qat` knows about a quantized Keras model, beyond the float model."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qat.config import Config
from qat.errors import QatError
from qat.frontends import region
from qat.frontends.keras.calls import detached
from qat.frontends.keras.names import KerasNames
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Traced
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan


@dataclass(eq=False)
class State:
    config: Config
    input_specs: Any
    paths: dict[str, str] = field(default_factory=dict)  # Of the layers, by key.
    range_keys: list[str] = field(default_factory=list)
    functions: dict[Any, Any] = field(default_factory=dict)  # Traces for eager callers.
    calls: int = 0
    steps_call_model: bool = False

    def _call(
        self, model: Any, inputs: Sequence[tf.Tensor], training: bool
    ) -> tuple[region.Results, Dataflow]:
        packed = tf.nest.pack_sequence_as(self.input_specs, list(inputs))
        call = functools.partial(detached, model, lambda: model(packed, training=training))
        return region.trace(call, inputs)[:2]

    def trace(self, model: Any, inputs: Sequence[tf.Tensor], training: bool = False) -> Traced:
        """Adds the float `model` to the current graph, and plans it."""
        names = KerasNames(model)
        with names.watching_calls():
            results, flow = self._call(model, inputs, training)
        plan = make_plan(flow, self.config, names, self.paths)
        return Traced(plan, _named_outputs(model, results.outputs))

    def fingerprint(self, model: Any) -> Counter[object]:
        """The ops and float constants of the float `model`'s inference, in no order."""
        found: Counter[object] = Counter()

        def note(*inputs: tf.Tensor) -> None:
            for op in self._call(model, inputs, False)[1].ops:
                is_value = op.type == "Const" and op.outputs[0].dtype.is_floating
                found[op.get_attr("value").SerializeToString() if is_value else op.type] += 1

        tf.compat.v1.wrap_function(note, tf.nest.flatten(self.input_specs))
        return found

    def discover(self, model: Any) -> None:
        """Finds the layers and ranges of the float `model`, in both of its modes."""
        plans: list[Plan] = []
        for training in (False, True):
            tf.compat.v1.wrap_function(
                lambda *inputs, mode=training: plans.append(self.trace(model, inputs, mode).plan),
                tf.nest.flatten(self.input_specs),
            )
        self.config.require_rules_to_match(row.path for plan in plans for row in plan)
        if not plans[0].has_kernels:
            raise QatError(
                "there is nothing to quantize: the model has no float32 convolution or dense "
                f"layer that qat supports and the rules leave in.\n{plans[0]}"
            )
        unseen = set(plans[0].range_keys) - set(plans[1].range_keys)
        for node in plans[0].nodes:
            tensors = (*node.match.inputs, node.match.output)
            if any(unseen.intersection(plans[0].quantizers[t.name].keys) for t in tensors):
                raise QatError(
                    f"{node.path} computes differently in training, so training would never see "
                    f"the range that inference needs ({min(unseen)}). Keep it float with "
                    f"rules=[qat.Rule({'^' + re.escape(node.path) + '$'!r}, skip=True)]"
                )
        self.paths = {**plans[1].paths, **plans[0].paths}
        self.range_keys = sorted({key for plan in plans for key in plan.range_keys})


def _named(nest: Any, defaults: Sequence[str], stem: str) -> list[str]:
    """A name for each leaf: its dictionary key, the layer's name, or a number."""
    count = len(tf.nest.flatten(nest))
    if isinstance(nest, dict) and len(nest) == count:
        return [str(key) for key in sorted(nest)]
    if len(set(defaults)) == len(defaults) == count:
        return list(defaults)
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _named_outputs(model: Any, outputs: Any) -> dict[str, tf.Tensor]:
    names = _named(outputs, getattr(model, "output_names", None) or [], "output")
    return dict(zip(names, tf.nest.flatten(outputs), strict=True))


def input_specs(model: Any, example: Any) -> Any:
    """Named TensorSpecs, from the model's inputs or from an `example` batch or its specs."""
    structure = version_of(model).input_structure(model) if example is None else example
    if structure is None:
        raise QatError(
            "the model does not know the shape of its inputs. Pass a batch or its tf.TensorSpec, "
            "as in qat.quantize_model(model, inputs=images)"
        )
    leaves = tf.nest.flatten(structure)
    given = [getattr(leaf, "name", None) for leaf in leaves]
    names = _named(structure, [name for name in given if name], "input")
    specs = []
    for leaf, name in zip(leaves, names, strict=True):
        shape, dtype = list(leaf.shape), tf.as_dtype(leaf.dtype)
        if example is not None and not isinstance(leaf, tf.TensorSpec):
            shape[0], dtype = None, tf.float32 if dtype == tf.float64 else dtype
        specs.append(tf.TensorSpec(shape, dtype, name))
    return tf.nest.pack_sequence_as(structure, specs)
