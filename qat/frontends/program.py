"""A quantized model as calibration and export see it, whichever front end it came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from qat.ranges import Ranges
from qat.rewriters.plan import Plan

DETECTION_OP = "TFLite_Detection_PostProcess"


class CustomOp(NamedTuple):
    """An op that only LiteRT has, such as detection post-processing. It gives float32 outputs."""

    name: str
    attributes: dict[str, bool | int | float]
    outputs: Sequence[str]

    @classmethod
    def detection(cls, attributes: Mapping[str, Any]) -> "CustomOp":
        """From TensorFlow's AttrValues."""
        public = {name: value for name, value in attributes.items() if not name.startswith("_")}
        values = {name: getattr(value, value.WhichOneof("value")) for name, value in public.items()}
        return cls(DETECTION_OP, values, ("boxes", "classes", "scores", "count"))


class Traced(NamedTuple):
    plan: Plan
    outputs: dict[str, tf.Tensor]  # Of the float model, by name.
    ending: CustomOp | None = None  # Takes those outputs, and gives the file its own.
    names: Any = None  # Gives the path of any op.


@dataclass(frozen=True, eq=False)
class Program:
    input_specs: Any  # A nest of named TensorSpecs.
    # Adds the float model, in inference mode, to the current graph. It takes the flat inputs.
    trace: Callable[[Sequence[tf.Tensor]], Traced]
    ranges: Ranges

    def with_batch_size(self, size: int | None) -> "Program":
        """Fixes the first axis of each input that leaves it open."""

        def fixed(spec: tf.TensorSpec) -> tf.TensorSpec:
            sizes = [n or (None if axis else size) for axis, n in enumerate(spec.shape)]
            return tf.TensorSpec(sizes, spec.dtype, spec.name)

        return replace(self, input_specs=tf.nest.map_structure(fixed, self.input_specs))

    def wrapped(self) -> tuple[Any, Traced]:
        """Traces into a graph of its own, which pieces can be cut from."""
        traces = []

        def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
            traces.append(self.trace(inputs))
            return list(traces[0].outputs.values())

        # Other names than the inputs', which an imported graph may use for its own nodes.
        flat = tf.nest.flatten(self.input_specs)
        specs = [tf.TensorSpec(spec.shape, spec.dtype, "qat_input") for spec in flat]
        return tf.compat.v1.wrap_function(body, specs), traces[0]
