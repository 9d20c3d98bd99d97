"""Runs the real clients' scripts under `qat run`."""

import subprocess
import sys
from pathlib import Path

import tensorflow as tf
from scenes import CLASSES, Scene, compose, write_data_set

from qat.demo.datasets import mnist_format

DEEPLAB_INPUT, DEEPLAB_LOGITS = "MobilenetV2/MobilenetV2/input", "logits/semantic/BiasAdd"


def qat(*arguments: object, cwd: str | None = None, **flags: object) -> str:
    command = [*map(str, arguments), *(f"--{name}={value}" for name, value in flags.items())]
    result = subprocess.run(
        [sys.executable, "-m", "qat", *command], cwd=cwd, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"qat {' '.join(command)} failed:\n{result.stderr[-3000:]}")
    return result.stdout + result.stderr


def detection(script: str, **flags: object) -> str:
    return qat("run", f"object_detection.{script}", **flags)


def deeplab(research: str, script: str, *arguments: object, **flags: object) -> str:
    model = {"model_variant": "mobilenet_v2", "output_stride": 16}
    path = (
        Path(__file__).resolve().with_name(script)
        if script.endswith(".py")
        else f"deeplab.{script}"
    )
    return qat("run", path, *arguments, cwd=research, **model | flags)


def export_deeplab(research: str, folder: Path, size: int, **flags: object) -> None:
    """Writes frozen.pb, and model.tflite from the preprocessed image to the logits."""
    frozen, checkpoint = folder / "frozen.pb", tf.train.latest_checkpoint(folder)
    flags |= {"quantize_delay_step": 0, "checkpoint_path": checkpoint, "export_path": frozen}
    deeplab(research, "export_model", *[f"--crop_size={size}"] * 2, **flags)
    qat(
        "export",
        frozen,
        output=folder / "model.tflite",
        inputs=DEEPLAB_INPUT,
        outputs=DEEPLAB_LOGITS,
    )


def export_ssd(pipeline: Path, folder: Path, **flags: object) -> None:
    """Writes tflite_graph.pb and model.tflite."""
    flags |= {
        "trained_checkpoint_prefix": tf.train.latest_checkpoint(folder),
        "output_directory": folder,
    }
    detection("export_tflite_ssd_graph", pipeline_config_path=pipeline, **flags)
    qat("export", folder / "tflite_graph.pb", output=folder / "model.tflite")


def fashion_scenes(source: str, folder: Path, size: int, train: int, test: int) -> list[Scene]:
    """Writes scenes of Fashion-MNIST's trousers, sneakers and bags. Returns those for testing."""
    scenes = []
    for (items, labels), count in zip(mnist_format(source), (train, test), strict=True):
        kind = (labels[:, None] == [1, 7, 8][:CLASSES]).nonzero()
        scenes.append(compose(items[kind[0]], kind[1], count, size, seed=count))
    write_data_set(folder, *scenes)
    return scenes[1]
