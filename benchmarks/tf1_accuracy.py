"""A small SSD and a small DeepLab on scenes of Fashion-MNIST items: float against the int8 file.

Each is trained in float, then fine-tuned twice for the same number of steps, with and without qat.

python benchmarks/tf1_accuracy.py --work DIR [--research DIR] [--nossd]
"""

import re
from pathlib import Path

import numpy as np
import tensorflow as tf
from absl import app, flags
from clients import deeplab, detection, export_deeplab, export_ssd, fashion_scenes
from scenes import CLASSES, Scene, ssd_pipeline

from qat.litert.running import predict

WORK = flags.DEFINE_string(
    "work", None, "A scratch folder; a float model there is reused.", required=True
)
DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "MNIST-format files.")
SSD = flags.DEFINE_bool("ssd", True, "Run the SSD.")
RESEARCH = flags.DEFINE_string("research", None, "tensorflow/models' research folder, for DeepLab.")
SIZE, TRAIN_SCENES, TEST_SCENES, BATCH = 65, 4000, 400, 16
SSD_STEPS, DEEPLAB_STEPS, FINE_TUNING_STEPS = 1500, 600, 200


def run_file(folder: Path, scenes: list[Scene]) -> list[np.ndarray]:
    images = np.stack([scene.image for scene in scenes]) * np.float32(2 / 255) - 1
    return predict((folder / "model.tflite").read_bytes(), [images])


def mean_average_precision(folder: Path, scenes: list[Scene]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(image: int, box: np.ndarray, label: float) -> dict:
        top, left, bottom, right = (box.clip(0, 1) * SIZE).tolist()
        return {
            "image_id": image,
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
        }

    objects = [
        entry(i, *one) for i, s in enumerate(scenes) for one in zip(s.boxes, s.labels, strict=True)
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(len(scenes))],
        "categories": [{"id": label + 1} for label in range(CLASSES)],
        "annotations": [
            o | {"id": i + 1, "iscrowd": 0, "area": np.prod(o["bbox"][2:])}
            for i, o in enumerate(objects)
        ],
    }
    truth.createIndex()
    found = [
        entry(image, boxes[i], labels[i] + 1) | {"score": float(scores[i])}
        for image, (boxes, labels, scores, count) in enumerate(
            zip(*run_file(folder, scenes), strict=True)
        )
        for i in range(int(count))
    ]
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def mean_iou(folder: Path, scenes: list[Scene]) -> float:
    logits = tf.compat.v1.image.resize_bilinear(
        run_file(folder, scenes)[0], [SIZE, SIZE], align_corners=True
    )
    found, truth = np.argmax(logits, -1), np.stack([scene.mask for scene in scenes])
    ious = [
        ((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum()
        for c in np.union1d(found, truth)
    ]
    return float(np.mean(ious))


def ssd(work: Path, scenes: list[Scene]) -> dict[str, float]:
    def train(name: str, steps: int, **options: object) -> Path:
        path = work / f"{name}.config"
        path.write_text(
            ssd_pipeline(
                work / "data", SIZE, steps, batch_size=BATCH, examples=TEST_SCENES, **options
            )
        )
        if not tf.train.latest_checkpoint(work / name):
            detection("legacy.train", train_dir=work / name, pipeline_config_path=path)
        return path

    train("ssd", SSD_STEPS)
    start = f'''fine_tune_checkpoint: "{tf.train.latest_checkpoint(work / "ssd")}"
      fine_tune_checkpoint_type: "detection" load_all_detection_checkpoint_vars: true'''
    scores = {}
    for name, block in {"float": None, "quantized": "delay: 0"}.items():
        folder = work / f"ssd-{name}"
        path = train(
            folder.name, FINE_TUNING_STEPS, learning_rate=2e-4, training=start, quantization=block
        )
        log = detection(
            "legacy.eval",
            checkpoint_dir=folder,
            eval_dir=folder / "eval",
            pipeline_config_path=path,
        )
        scores[name] = float(re.findall(r"DetectionBoxes_Precision/mAP: ([\d.]+)", log)[-1])
    export_ssd(path, folder, use_regular_nms=True)
    return scores | {".tflite": mean_average_precision(folder, scenes)}


def segmentation(research: str, work: Path, scenes: list[Scene]) -> dict[str, float]:
    model, crop = {"depth_multiplier": 0.25, "output_stride": 8}, f"{SIZE},{SIZE}"
    data, start = {"dataset_dir": work / "data", **model}, work / "deeplab/model"
    if not tf.train.latest_checkpoint(start.parent):
        deeplab(
            research, "deeplab_float.py", checkpoint=start, size=SIZE, steps=DEEPLAB_STEPS, **data
        )
    training = {
        "train_crop_size": crop,
        "train_batch_size": BATCH,
        "training_number_of_steps": FINE_TUNING_STEPS,
    }
    training |= {
        "tf_initial_checkpoint": start,
        "fine_tune_batch_norm": False,
        "base_learning_rate": 1e-3,
    }
    training |= {"min_scale_factor": 1, "max_scale_factor": 1}
    scores = {}
    for name, delay in {"float": -1, "quantized": 0}.items():
        folder, given = work / f"deeplab-{name}", {"quantize_delay_step": delay, **data}
        deeplab(research, "train", train_logdir=folder, **training, **given)
        given |= {"checkpoint_dir": folder, "eval_logdir": folder / "eval", "eval_crop_size": crop}
        log = deeplab(research, "eval", "--max_number_of_evaluations=1", **given)
        scores[name] = float(re.findall(r"miou_1.0_overall\[([\d.]+)\]", log)[-1])
    export_deeplab(research, folder, SIZE, **model)
    return scores | {".tflite": mean_iou(folder, scenes)}


def main(_: list[str]) -> None:
    work = Path(WORK.value).resolve()
    scenes = fashion_scenes(DATA.value, work / "data", SIZE, TRAIN_SCENES, TEST_SCENES)
    if SSD.value:
        print("SSD mAP:", {name: f"{score:.2%}" for name, score in ssd(work, scenes).items()})
    if RESEARCH.value:
        scores = segmentation(RESEARCH.value, work, scenes)
        print("DeepLab mIoU:", {name: f"{score:.2%}" for name, score in scores.items()})


if __name__ == "__main__":
    app.run(main)
