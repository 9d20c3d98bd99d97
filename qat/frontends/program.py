"""A quantized model as calibration and export see it, whichever front end it came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from qat.frontends.collection import collector_paused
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

    @property
    def flat_specs(self) -> list[tf.TensorSpec]:
        return tf.nest.flatten(self.input_specs)

    def packed(self, flat: Sequence[Any]) -> Any:
        """In the structure of the inputs."""
        return tf.nest.pack_sequence_as(self.input_specs, list(flat))

    def smallest(self, batch: Sequence[Any]) -> list[Any]:
        """The first sample of flat inputs, unless the model's batch size is fixed."""
        return [x[: spec.shape[0] or 1] for x, spec in zip(batch, self.flat_specs, strict=True)]

    def with_shapes(self, shapes: Sequence[Sequence[int | None]]) -> "Program":
        pairs = zip(shapes, self.flat_specs, strict=True)
        specs = [tf.TensorSpec(shape, spec.dtype, spec.name) for shape, spec in pairs]
        return replace(self, input_specs=self.packed(specs))

    def with_batch_size(self, size: int | None) -> "Program":
        """Fixes the first axis of each input that leaves it open."""
        shapes = (spec.shape for spec in self.flat_specs)
        return self.with_shapes([[*(n or size for n in s[:1]), *s[1:]] for s in shapes])

    @collector_paused()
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
