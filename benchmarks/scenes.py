"""Small detection and segmentation data sets, composed from grey items, and pipelines for them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

CLASSES = 3


class Scene(NamedTuple):
    image: np.ndarray  # uint8, RGB.
    mask: np.ndarray  # 0 for the background, otherwise the item's label.
    boxes: np.ndarray  # Top, left, bottom, right, from 0 to 1.
    labels: np.ndarray  # From 1.


def compose(items: np.ndarray, labels: np.ndarray, count: int, size: int, seed: int) -> list[Scene]:
    """Puts one to three tinted items into separate quarters of a noisy image."""
    rng, half, scenes = np.random.default_rng(seed), size // 2, []
    for _ in range(count):
        image, mask, boxes = rng.uniform(0, 0.15, (size, size, 3)), np.zeros((size, size)), []
        chosen = rng.integers(len(items), size=rng.integers(1, 4))
        for index, quarter in zip(chosen, rng.permutation(4), strict=False):
            side = rng.integers(half * 2 // 3, half + 1)
            top, left = np.multiply(divmod(quarter, 2), half) + rng.integers(
                half - side + 1, size=2
            )
            pick = np.arange(side) * items.shape[1] // side
            item, place = items[index][pick][:, pick], np.s_[top : top + side, left : left + side]
            image[place] = np.maximum(image[place], item * rng.uniform(0.6, 1, 3))
            mask[place] = (item[..., 0] > 0.05) * (labels[index] + 1)
            boxes.append(np.array([top, left, top + side, left + side]) / size)
        scenes.append(
            Scene(np.uint8(image * 255), np.uint8(mask), np.array(boxes), labels[chosen] + 1)
        )
    return scenes


def _feature(values: list) -> tf.train.Feature:
    if isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list={"value": values})
    return tf.train.Feature(
        **{f"{'float' if isinstance(values[0], float) else 'int64'}_list": {"value": values}}
    )


def write_records(scenes: list[Scene], path: Path) -> None:
    """With the features of both the Object Detection API and DeepLab."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, scene in enumerate(scenes):
            corners = zip(("ymin", "xmin", "ymax", "xmax"), scene.boxes.T.tolist(), strict=True)
            features = {
                "encoded": [tf.io.encode_png(scene.image).numpy()],
                "format": [b"png"],
                "filename": [b"%d" % number],
                "source_id": [b"%d" % number],
                "height": [scene.image.shape[0]],
                "width": [scene.image.shape[1]],
                "object/class/label": scene.labels.tolist(),
                **{f"object/bbox/{name}": values for name, values in corners},
                "segmentation/class/encoded": [tf.io.encode_png(scene.mask[..., None]).numpy()],
                "segmentation/class/format": [b"png"],
            }
            feature = {f"image/{name}": _feature(values) for name, values in features.items()}
            writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())


def write_data_set(folder: Path, train: list[Scene], test: list[Scene]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_records(train, folder / "train-0.tfrecord")
    write_records(test, folder / "val-0.tfrecord")
    items = (f"item {{ id: {n} name: 'class {n}' }}\n" for n in range(1, CLASSES + 1))
    (folder / "labels.pbtxt").write_text("".join(items))


def ssd_pipeline(
    data: Path,
    size: int,
    steps: int,
    *,
    extractor: str = "ssd_mobilenet_v1",
    batch_size: int = 4,
    learning_rate: float = 0.003,
    examples: int = 4,
    training: str = "",
    moving_averages: bool = False,
    quantization: str | None = None,
) -> str:
    """A quarter-width SSD. `training` and `quantization` go into their blocks as they are."""
    layers = """conv_hyperparams {
      activation: RELU_6
      regularizer { l2_regularizer { weight: 0.00004 } }
      initializer { truncated_normal_initializer { stddev: 0.03 } }
      batch_norm { train: true scale: true decay: 0.9 epsilon: 0.001 }
    }"""
    averaging = str(moving_averages).lower()

    def reader(split: str) -> str:
        return f"""label_map_path: "{data}/labels.pbtxt" num_readers: 1
      tf_record_input_reader {{ input_path: "{data}/{split}-0.tfrecord" }}"""

    return f"""
model {{ ssd {{
  num_classes: {CLASSES}
  inplace_batchnorm_update: true
  image_resizer {{ fixed_shape_resizer {{ height: {size} width: {size} }} }}
  feature_extractor {{
    type: "{extractor}" depth_multiplier: 0.25 min_depth: 16 num_layers: 2
    override_base_feature_extractor_hyperparams: true
    {layers}
  }}
  box_predictor {{ convolutional_box_predictor {{
    kernel_size: 3 class_prediction_bias_init: -4 {layers}
  }} }}
  anchor_generator {{ ssd_anchor_generator {{
    num_layers: 2 min_scale: 0.35 max_scale: 0.45 aspect_ratios: 1
    reduce_boxes_in_lowest_layer: false
  }} }}
  box_coder {{ faster_rcnn_box_coder {{ y_scale: 10 x_scale: 10 height_scale: 5 width_scale: 5 }} }}
  matcher {{ argmax_matcher {{ force_match_for_each_row: true }} }}
  similarity_calculator {{ iou_similarity {{ }} }}
  encode_background_as_zeros: true
  loss {{
    classification_loss {{ weighted_sigmoid_focal {{ alpha: 0.5 gamma: 2 }} }}
    localization_loss {{ weighted_smooth_l1 {{ }} }}
  }}
  post_processing {{
    score_converter: SIGMOID
    batch_non_max_suppression {{
      score_threshold: 0.01 iou_threshold: 0.5 max_detections_per_class: 10 max_total_detections: 10
    }}
  }}
}} }}
train_config {{
  batch_size: {batch_size} num_steps: {steps} num_batch_queue_threads: 1 max_number_of_boxes: 3
  optimizer {{
    use_moving_average: {averaging} moving_average_decay: 0.5
    adam_optimizer {{ learning_rate {{ cosine_decay_learning_rate {{
      learning_rate_base: {learning_rate} total_steps: {steps}
      warmup_steps: 0 warmup_learning_rate: 0
    }} }} }}
  }}
  {training}
}}
train_input_reader {{ {reader("train")} }}
eval_config {{
  metrics_set: "coco_detection_metrics" num_examples: {examples} max_evals: 1 num_visualizations: 0
  use_moving_averages: {averaging}
}}
eval_input_reader {{ shuffle: false {reader("val")} }}
{"" if quantization is None else f"graph_rewriter {{ quantization {{ {quantization} }} }}"}
"""
