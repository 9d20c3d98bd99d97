"""A plain function, a tf.Module or a loaded SavedModel, quantized."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.frontends import region
from qat.frontends.discovery import discover
from qat.frontends.program import Program, Traced
from qat.frontends.saved_options import SavedWidths
from qat.frontends.signatures import as_arguments, input_specs, named_outputs
from qat.ranges import Ranges, new_ranges
from qat.rewriters.dataflow import Dataflow, producers, reachable
from qat.rewriters.keys import CONSTANT, numbered
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan


class FunctionNames:
    """A weight's key is its variable's own name, numbered in the order of first use."""

    def __init__(self) -> None:
        self.variables: dict[int, tf.Variable] = {}  # By the id of the handle.
        self._keys: dict[int, str] = {}
        self._counts: Counter[str] = Counter()

    def note_variables(self) -> None:
        for variable in tf_private.variables_read(tf.compat.v1.get_default_graph()):
            self.variables.update(dict.fromkeys(map(id, tf_private.handles(variable)), variable))

    def weight_key(self, kernel: tf.Tensor) -> str:
        for op in reachable([kernel.op], producers):
            handle = op.type == "Placeholder" and id(tf_private.captured(op.outputs[0]))
            if handle in self.variables:
                variable = self.variables[handle]
                if id(variable) not in self._keys:
                    name = variable.name.rpartition("/")[2].partition(":")[0]
                    self._keys[id(variable)] = numbered(name, "_", self._counts)
                return self._keys[id(variable)]
        return CONSTANT

    def path(self, op: tf.Operation) -> str:
        return op.name.rpartition("/")[0] or op.name


def _takes_training(function: Callable[..., Any]) -> bool:
    # A loaded object keeps its `__call__` as an attribute.
    target = vars(function).get("__call__", function) if hasattr(function, "__dict__") else function
    return "training" in inspect.signature(target).parameters


@dataclass(eq=False)
class _Planning:
    """What a tf.Module must not track, or it would wrap and save it."""

    function: Callable[..., Any]
    config: Config
    specs: Any
    names: FunctionNames = field(default_factory=FunctionNames)
    paths: dict[str, str] = field(default_factory=dict)
    traces: dict[Any, Any] = field(default_factory=dict)

    def call(self, args: Any, kwargs: Any, training: bool) -> region.Results:
        given = {"training": training} if _takes_training(self.function) else {}
        return region.Results(tf_private.autographed(self.function)(*args, **kwargs, **given), ())

    def plan(self, flow: Dataflow) -> Plan:
        self.names.note_variables()
        return make_plan(flow, self.config, self.names, self.paths)

    def trace(self, inputs: Sequence[tf.Tensor], training: bool = False) -> Traced:
        args = as_arguments(self.specs, inputs)
        results, flow, _ = region.trace(lambda: self.call(args, {}, training), inputs)
        return Traced(self.plan(flow), named_outputs(results.outputs))

    def discover(self) -> Ranges:
        def plan(inputs: Sequence[tf.Tensor], training: bool, known_paths: dict[str, str]) -> Plan:
            return replace(self, paths=known_paths).trace(inputs, training).plan

        self.paths, keys = discover(self.config, [(plan, self.specs)])
        return new_ranges(keys)


class QuantizedFunction(tf.Module):
    """Call it like the function, with `training=True` for a training step."""

    def __init__(self, function: Callable[..., Any], example: Any, config: Config) -> None:
        super().__init__(name="quantized")
        self.function, self._planning = function, _Planning(function, config, input_specs(example))
        self._ranges = self._planning.discover()
        self.qat_ranges, self.qat_step = dict(self._ranges.variables), self._ranges.step
        self.qat_widths = SavedWidths(config)
        # A plain function's variables belong to no module, yet must train and be saved.
        self.read_variables = list(
            {id(v): v for v in self._planning.names.variables.values()}.values()
        )

    @tf_private.not_autographed
    def __call__(self, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        planning = self._planning
        call = functools.partial(planning.call, training=training)
        if region.is_tracing():
            return call(args, kwargs).outputs
        rewriter = region.Rewriter(call, planning.plan, self._ranges, planning.config, training)
        return rewriter(args, kwargs, planning.traces, training).outputs

    def qat_program(self) -> Program:
        return Program(self._planning.specs, self._planning.trace, self._ranges)
