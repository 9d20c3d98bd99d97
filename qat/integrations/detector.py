"""A TF2 Object Detection API model, quantized.

It is a Keras layer that is called through `predict`, so that method is rewritten.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends import region
from qat.frontends.discovery import discover
from qat.frontends.graph.checkpoints import open_checkpoint, require_same_widths
from qat.frontends.keras.calls import detached, reattached
from qat.frontends.keras.names import KerasNames
from qat.frontends.program import CustomOp, Program, Traced
from qat.ranges import new_ranges
from qat.rewriters.dataflow import Dataflow
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan

_STATE = "qat"  # The model's child in checkpoints.
_WIDTHS = f"model/{_STATE}/widths/.ATTRIBUTES/VARIABLE_VALUE"


def is_float(checkpoint: str) -> bool:
    return not open_checkpoint(checkpoint)[1].has_tensor(_WIDTHS)


class QuantizedDetector:
    """Builds an SSD model and replaces its `predict`."""

    def __init__(self, model: Any, image_shape: Sequence[int], config: Config) -> None:
        self.model, self._float_predict, self._config = model, model.predict, config
        self._spec = tf.TensorSpec([1, *image_shape], tf.float32, "input")
        self._float_predict(tf.zeros(self._spec.shape), None)

        def plan(inputs: Sequence[tf.Tensor], training: bool, known_paths: dict[str, str]) -> Plan:
            self._paths = known_paths
            return self._trace(inputs[0], training)[1]

        found = discover(config, [(plan, self._spec)])
        self._paths = found.paths
        self._ranges = new_ranges(found.range_keys)
        # Not among the model's weights, which optimizers average.
        children = {
            key.replace("/", "."): variable for key, variable in self._ranges.variables.items()
        }
        with tf.device("CPU:0"):
            self._widths = tf.Variable(
                config.widths(),
                trainable=False,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )
        self._state = tf.train.Checkpoint(step=self._ranges.step, widths=self._widths, **children)
        tf_private.track(model, _STATE, self._state)
        vars(model)["predict"] = self.predict

    def _plan(self, flow: Dataflow) -> Plan:
        return make_plan(flow, self._config, KerasNames(self.model), self._paths)

    def _call(self, training: bool, args: Any, kwargs: Any) -> region.Results:
        import tf_keras

        was_training, self.model._is_training = self.model._is_training, training
        try:
            with tf_keras.backend.learning_phase_scope(training):
                predict = tf_private.autographed(self._float_predict)
                return detached(self.model, lambda: predict(*args, **kwargs))
        finally:
            self.model._is_training = was_training

    def _trace(self, image: tf.Tensor, training: bool) -> tuple[dict[str, Any], Plan]:
        results, flow, _ = region.trace(lambda: self._call(training, (image, None), {}), [image])
        return results.outputs, self._plan(flow)

    @tf_private.not_autographed
    def predict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if tf.executing_eagerly():
            raise QatError("a quantized detection model must predict inside a tf.function")
        training = bool(self.model._is_training)
        call = functools.partial(self._call, training)
        rewriter = region.Rewriter(call, self._plan, self._ranges, self._config, training)
        return reattached(self.model, rewriter.in_graph(args, kwargs), training)

    def note_widths(self) -> None:
        """After a restore for training, which may go on at other widths."""
        self._widths.assign(self._config.widths())

    @contextlib.contextmanager
    def ranges_hidden(self) -> Iterator[None]:
        """For a restore that insists on finding every variable, and may read a float checkpoint."""
        tf_private.untrack(self.model, _STATE)
        try:
            yield
        finally:
            tf_private.track(self.model, _STATE, self._state)

    def require_fit(self, checkpoint: str) -> None:
        """For evaluation and export, the checkpoint must have been trained with these widths."""
        if is_float(checkpoint):
            raise QatError(
                f"{checkpoint} is a float checkpoint, with no ranges; train it quantized"
            )
        trained = open_checkpoint(checkpoint)[1].get_tensor(_WIDTHS).decode()
        require_same_widths(checkpoint, trained, self._config)

    def program(self, module: Any, pipeline: Any) -> Program:
        """`module` is the exporter's SSDModule, which has the post-processing's settings."""
        from object_detection.builders import post_processing_builder
        from object_detection.core.box_list import BoxList

        signature = text_format.Parse(
            module.postprocess_implements_signature(), tf.compat.v1.NameAttrList()
        )
        _, to_scores = post_processing_builder.build(pipeline.model.ssd.post_processing)
        corners = self._float_predict(tf.zeros(self._spec.shape), None)["anchors"]
        anchors = tf.stack(BoxList(corners).get_center_coordinates_and_sizes(), 1).numpy()

        def trace(inputs: Sequence[tf.Tensor]) -> Traced:
            predictions, plan = self._trace(inputs[0], training=False)
            outputs = {
                "box_encodings": predictions["box_encodings"],
                "class_predictions": to_scores(predictions["class_predictions_with_background"]),
                "anchors": tf.constant(anchors),
            }
            return Traced(plan, outputs, CustomOp.detection(signature.attr))

        return Program([self._spec], trace, self._ranges)
