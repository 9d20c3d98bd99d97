"""Takes frozen graphs and a checkpoint to int8 with `qat quantize`, beside TensorFlow's converter.

python benchmarks/model_files.py --work DIR --photos DIR

Their weights are random, which makes any rounding grow without bound; pretrained.py has accuracy.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import frozen_models
import numpy as np
import tensorflow as tf
from absl import app, flags
from litert_files import float_operators
from PIL import Image
from pretrained import crops

from qat.analysis.comparison import latencies
from qat.tuning.images import find_images

WORK = flags.DEFINE_string("work", None, "A scratch folder.", required=True)
PARTS = flags.DEFINE_list("parts", "inception,retinanet", "Which comparisons.")
SCALING = ["--mean", "127.5", "--std", "127.5", "--resize", "stretch"]
IMAGES = 500
# Through a small process, since a child's peak starts at its parent's.
PEAK = """import resource, subprocess, sys
subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def command(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak megabytes and any error."""
    start = time.perf_counter()
    qat = [sys.executable, "-m", "qat", "quantize", *map(str, arguments), *SCALING]
    result = subprocess.run([sys.executable, "-c", PEAK, *qat], capture_output=True, text=True)
    return time.perf_counter() - start, int(result.stdout.split()[-1]) / 1024, result.stderr.strip()


def converted(graph: Path, outputs: list[str], size: int, data: np.ndarray | None = None) -> bytes:
    nodes = tf.compat.v1.GraphDef.FromString(graph.read_bytes()).node
    name = next(node.name for node in nodes if node.op == "Placeholder")
    converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
        str(graph), [name], outputs or [nodes[-1].name], {name: [1, size, size, 3]}
    )
    if data is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([scaled(image[None])] for image in data)
    return converter.convert()


def scaled(images: np.ndarray) -> np.ndarray:
    return (np.float32(images) - 127.5) / 127.5


def compare(
    title: str, files: dict[str, bytes], seconds: dict[str, float], test: np.ndarray
) -> None:
    times = latencies(list(files.values()), [test[:1]], threads=1, seconds=5)
    print(f"\n| {title} | MB | ms | Faster by | Float ops | Seconds to make |")
    print("|---|---|---|---|---|---|")
    for (name, content), milliseconds in zip(files.items(), times, strict=True):
        print(
            f"| {name} | {len(content) / 1e6:.1f} | {milliseconds:.1f} "
            f"| {times[0] / milliseconds:.2f}x | {float_operators(content).total()} "
            f"| {seconds.get(name, 0):.0f} |",
            flush=True,
        )


def one_model(name: str, work: Path, data: np.ndarray, test: np.ndarray) -> None:
    if not (graph := work / f"{name}.pb").exists():
        frozen_models.write(name, scaled(data[:16]), work)
    size, count = (299, IMAGES) if name == "inception" else (320, 8)
    given, outputs = ["--data", work / "photos", "--samples", count, "-o", work / "m.tflite"], []
    if name == "retinanet":
        print(refusal := command(graph, *given)[2])
        outputs = re.search(r"--outputs (\S+),\s", refusal)[1].split(",")
        given += ["--outputs", ",".join(outputs)]
    files, seconds = {"float": converted(graph, outputs, size)}, {}
    for label, source, more in (
        ("qat", graph, []),
        ("qat, checkpoint", work / name, ["--samples", 8]),
    ):
        if source != graph and not outputs:
            more += ["--outputs", "predictions/Softmax"]
        seconds[label], peak, error = command(source, *given, *more)
        print(f"{name}, {label}: peak {peak:.0f} MB")
        assert not error, error
        files[label] = (work / "m.tflite").read_bytes()
    start = time.perf_counter()
    files["converter"] = converted(
        graph, outputs, size, tf.image.resize(data[:count], (size, size)).numpy()
    )
    seconds["converter"] = time.perf_counter() - start
    compare(name, files, seconds, tf.image.resize(scaled(test), (size, size)).numpy())


def main(_: list[str]) -> None:
    work, photos = Path(WORK.value), find_images(Path(flags.FLAGS.photos))
    data, test = crops(photos[::2], IMAGES, 299), crops(photos[1::2], 1, 299)
    (work / "photos").mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(data):
        Image.fromarray(image).save(work / f"photos/{index:03}.png", compress_level=1)
    for name in ("inception", "retinanet"):
        if name in PARTS.value:
            one_model(name, work, data, test)
    if "inception" in PARTS.value:
        given = ["--data", work / "photos", "--samples", IMAGES // 10, "-o", work / "m.tflite"]
        seconds, peak, _ = command(work / "inception.pb", *given)
        print(f"\ninception on a tenth of the images: {seconds:.0f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    flags.mark_flag_as_required("photos")
    app.run(main)
