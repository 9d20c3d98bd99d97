"""A plain function, a tf.Module or a loaded SavedModel, quantized."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.frontends import region
from qat.frontends.discovery import discover
from qat.frontends.program import Program, Traced
from qat.frontends.saved_options import SavedWidths
from qat.frontends.signatures import as_arguments, input_specs, named_outputs
from qat.ranges import new_ranges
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


class QuantizedFunction(tf.Module):
    """Call it like the function, with `training=True` for a training step."""

    def __init__(self, function: Callable[..., Any], example: Any, config: Config) -> None:
        super().__init__(name="quantized")
        self.function = function
        names, specs = FunctionNames(), input_specs(example)
        # In a closure, so that tf.Module does not track or wrap them.
        plain: dict[str, Any] = {"paths": {}, "traces": {}}
        self._plain = lambda: (config, names, specs, plain["paths"], plain["traces"])
        found = discover(config, [(lambda xs, training: self._trace(xs, training).plan, specs)])
        plain["paths"] = found.paths
        ranges = new_ranges(found.range_keys)
        self._ranges = lambda: ranges
        self.qat_ranges, self.qat_step = dict(ranges.variables), ranges.step
        self.qat_widths = SavedWidths(config)
        # A plain function's variables belong to no module, yet must train and be saved.
        self.read_variables = list({id(v): v for v in names.variables.values()}.values())

    def _float_call(self, args: Any, kwargs: Any, training: bool) -> region.Results:
        given = {"training": training} if _takes_training(self.function) else {}
        return region.Results(tf_private.autographed(self.function)(*args, **kwargs, **given), ())

    def _plan(self, flow: Dataflow) -> Plan:
        config, names, _, paths, _ = self._plain()
        names.note_variables()
        return make_plan(flow, config, names, paths)

    def _trace(self, inputs: Sequence[tf.Tensor], training: bool = False) -> Traced:
        args = as_arguments(self._plain()[2], inputs)
        results, flow, _ = region.trace(lambda: self._float_call(args, {}, training), inputs)
        return Traced(self._plan(flow), named_outputs(results.outputs))

    @tf_private.not_autographed
    def __call__(self, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        call = functools.partial(self._float_call, training=training)
        if region.is_tracing():
            return call(args, kwargs).outputs
        config, *_, traces = self._plain()
        rewriter = region.Rewriter(call, self._plan, self._ranges(), config, training)
        return rewriter(args, kwargs, traces, training).outputs

    def qat_program(self) -> Program:
        return Program(self._plain()[2], self._trace, self._ranges())
