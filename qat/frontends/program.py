"""A quantized model as calibration and export see it, whichever front end it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from qat.ranges import Ranges
from qat.rewriters.plan import Plan


class Traced(NamedTuple):
    plan: Plan
    outputs: dict[str, tf.Tensor]  # Of the float model, by name.


@dataclass(frozen=True, eq=False)
class Program:
    input_specs: Any  # A nest of named TensorSpecs.
    # Adds the float model, in inference mode, to the current graph. It takes the flat inputs.
    trace: Callable[[Sequence[tf.Tensor]], Traced]
    ranges: Ranges

    def wrapped(self) -> tuple[Any, Traced]:
        """Traces into a graph of its own, which `prune` can cut pieces from."""
        traces = []

        def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
            traces.append(self.trace(inputs))
            return list(traces[0].outputs.values())

        return tf.compat.v1.wrap_function(body, tf.nest.flatten(self.input_specs)), traces[0]
