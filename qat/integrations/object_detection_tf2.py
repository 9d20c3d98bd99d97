"""The `graph_rewriter` block for the Object Detection API's TF2 scripts, which ignore it."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qat.errors import QatError
from qat.frontends.graph.checkpoints import open_checkpoint, require_steps_left
from qat.integrations.detector import QuantizedDetector, is_float
from qat.integrations.object_detection import config_of
from qat.litert.export import export

Original = Callable[..., Any]
_STEP = "step/.ATTRIBUTES/VARIABLE_VALUE"
_ANY_SIZE = 512  # For finding the layers of a model that takes images of any size.


class Hooks:
    """Remembers the pipeline until the script builds its model, and then that model."""

    def __init__(self) -> None:
        self._pipeline: Any = None
        self._detector: QuantizedDetector | None = None
        self._training = False
        self._train_steps: int | None = None

    def table(self) -> list[tuple[str, str, Any]]:
        api = "object_detection"
        return [
            (f"{api}.utils.config_util", "create_configs_from_pipeline_proto", self._note_pipeline),
            (f"{api}.exporter_lib_v2", "export_inference_graph", self._note_pipeline),
            (f"{api}.export_tflite_graph_lib_tf2", "export_tflite_model", self._export_tflite),
            (f"{api}.builders.model_builder", "build", self._build),
            (f"{api}.model_lib_v2", "train_loop", self._train),
            (f"{api}.model_lib_v2", "_ensure_model_is_built", self._ensure_built),
            (f"{api}.model_lib_v2", "load_fine_tune_checkpoint", self._fine_tune),
            ("tensorflow.python.checkpoint.checkpoint", "Checkpoint.restore", self._restore),
        ]

    def _note_pipeline(self, original: Original, given: dict[str, Any]) -> Any:
        self._pipeline = given["pipeline_config"]
        return original()

    def _build(self, original: Original, given: dict[str, Any]) -> Any:
        from object_detection.utils import config_util

        model, config = original(), given["model_config"]
        wanted = self._pipeline is not None and self._pipeline.HasField("graph_rewriter")
        # The input pipeline builds a second model, only for its preprocessing.
        if not wanted or self._detector or not tf.executing_eagerly():
            return model
        if config.WhichOneof("model") != "ssd":
            raise QatError("in TF2, graph_rewriter works only for ssd models; remove the block")
        resizer = config.ssd.image_resizer
        size = [n if n > 0 else _ANY_SIZE for n in config_util.get_spatial_image_size(resizer)]
        settings = getattr(resizer, resizer.WhichOneof("image_resizer_oneof"))
        channels = 1 if getattr(settings, "convert_to_grayscale", False) else 3
        options = config_of(self._pipeline.graph_rewriter)
        self._detector = QuantizedDetector(model, [*size, channels], options)
        return model

    def _train(self, original: Original, given: dict[str, Any]) -> Any:
        self._training, self._train_steps = True, given["train_steps"]
        return original()

    def _ensure_built(self, original: Original, given: dict[str, Any]) -> None:
        if not self._detector:  # Ours is built, and cannot run before it has ranges.
            original()

    def _fine_tune(self, original: Original, given: dict[str, Any]) -> None:
        if not self._detector:
            return original()
        with self._detector.ranges_hidden():
            original()
        self._detector.note_widths()

    def _restore(self, original: Original, given: dict[str, Any]) -> Any:
        detector, root, path = self._detector, given["self"], given["save_path"]
        if not (detector and path and getattr(root, "model", None) is detector.model):
            return original()
        if not self._training:
            detector.require_fit(path)
        elif hasattr(root, "step") and is_float(path):
            wanted = self._train_steps or self._pipeline.train_config.num_steps
            require_steps_left(path, open_checkpoint(path)[1].get_tensor(_STEP), wanted)
        status = original()
        detector.note_widths()
        return status

    def _export_tflite(self, original: Original, given: dict[str, Any]) -> None:
        """Writes model.tflite itself: TensorFlow's converter would leave the SavedModel float."""
        from object_detection import export_tflite_graph_lib_tf2 as exporter

        pipeline = self._pipeline = given["pipeline_config"]
        if not pipeline.HasField("graph_rewriter"):
            return original()
        latest, _ = open_checkpoint(given["trained_checkpoint_dir"])
        model = exporter.model_builder.build(pipeline.model, is_training=False)
        tf.train.Checkpoint(model=model).restore(
            latest
        ).expect_partial().assert_existing_objects_matched()
        module = exporter.SSDModule(
            pipeline, model, given["max_detections"], given["use_regular_nms"]
        )
        path = os.path.join(given["output_directory"], "model.tflite")
        os.makedirs(given["output_directory"], exist_ok=True)
        assert self._detector
        export(self._detector.program(module, pipeline), path, integer_io=False)
        print(f"Wrote {path}")
