"""Working versions of the few removed features that the clients need."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import tensorflow as tf

from qat.errors import QatError
from qat.frontends.graph import graph_defs

v1 = tf.compat.v1


class MovingAverageOptimizer(tf.compat.v1.train.Optimizer):
    """Keeps an exponential moving average of each variable that `opt` updates."""

    def __init__(self, opt: Any, average_decay: float = 0.9999, num_updates: Any = None) -> None:
        super().__init__(use_locking=False, name="MovingAverage")
        self._optimizer = opt
        self._averages = v1.train.ExponentialMovingAverage(average_decay, num_updates)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        update = self._optimizer.apply_gradients(pairs, global_step, name)
        with tf.control_dependencies([update]):
            return self._averages.apply([v for gradient, v in pairs if gradient is not None])


class ModelAnalyzer:
    """contrib.tfprof.model_analyzer, on tf.compat.v1.profiler."""

    _options = v1.profiler.ProfileOptionBuilder
    TRAINABLE_VARS_PARAMS_STAT_OPTIONS: ClassVar = _options.trainable_variables_parameter()
    FLOAT_OPS_OPTIONS: ClassVar = _options.float_operation()

    @staticmethod
    def print_model_analysis(
        graph: tf.Graph,
        run_meta: Any = None,
        op_log: Any = None,
        tfprof_cmd: str = "scope",
        tfprof_options: Any = TRAINABLE_VARS_PARAMS_STAT_OPTIONS,
    ) -> Any:
        return v1.profiler.profile(graph, run_meta, op_log, tfprof_cmd, tfprof_options)


def profile_context(profile_dir: str | None, enabled: bool = True) -> AbstractContextManager[None]:
    if enabled:
        raise QatError("TensorFlow no longer has tfprof's ProfileContext; drop --profile_logdir")
    return nullcontext()


def transform_graph(
    graph_def: Any, inputs: Sequence[str], outputs: Sequence[str], transforms: Sequence[str]
) -> Any:
    if inputs or list(transforms) != ["strip_unused_nodes"]:
        raise QatError(
            f"the script asks TransformGraph for {list(transforms)}; `qat run` only supplies "
            "strip_unused_nodes, without inputs"
        )
    return graph_defs.extract(graph_def, {node.name: node for node in graph_def.node}, outputs)
