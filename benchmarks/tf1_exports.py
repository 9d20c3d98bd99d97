"""Takes the clients' full-size models from training to .tflite, and compares each op's output.

python benchmarks/tf1_exports.py --work DIR --pipelines A.config,B.config --research DIR
"""

import re
from pathlib import Path

import flatbuffers
import numpy as np
import tensorflow as tf
from absl import app, flags, logging
from ai_edge_litert import schema_py_generated as schema
from clients import DEEPLAB_INPUT, deeplab, detection, export_deeplab, export_ssd, fashion_scenes
from google.protobuf import text_format
from litert_files import float_operators

from qat.frontends.graph import graph_defs
from qat.litert.running import predict

WORK = flags.DEFINE_string("work", None, "A scratch folder.", required=True)
DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "MNIST-format files.")
PIPELINES = flags.DEFINE_list("pipelines", [], "SSD pipeline configs for the TF1 trainer.")
RESEARCH = flags.DEFINE_string("research", None, "tensorflow/models' research folder, for DeepLab.")
STEPS, SIZE = 3, 257


def compare(frozen: Path, exported: Path, input_name: str) -> str:
    """Each op of the eval graph gets the inputs that it had in LiteRT."""
    model = schema.ModelT.InitFromPackedBuf(exported.read_bytes())
    graph = model.subgraphs[0]
    floats = set(float_operators(exported.read_bytes()))
    source = graph_defs.read_proto(frozen, tf.compat.v1.GraphDef())
    nodes = {node.name: node for node in source.node}
    names = {
        t: f"qat/{graph.tensors[t].name.decode()}/codes"
        for op in graph.operators
        for t in op.outputs
    }
    names = {int(tensor): name for tensor, name in names.items() if name in nodes}
    graph.outputs, model.signatureDefs = list(names), None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")

    image = (
        np.random.default_rng(0)
        .uniform(-1, 1, graph.tensors[graph.inputs[0]].shape)
        .astype(np.float32)
    )
    actual = predict(bytes(builder.Output()), [image])
    actual = [
        codes - np.float32(graph.tensors[tensor].quantization.zeroPoint[0])
        for tensor, codes in zip(names, actual, strict=True)
    ]
    graph_defs.rename_inputs(
        nodes.values(), {f"{name}:0": f"{name}/fed" for name in names.values()}
    )
    feeds = {f"{input_name}:0": image}
    for name, codes in zip(names.values(), actual, strict=True):
        nodes[f"{name}/fed"] = tf.compat.v1.NodeDef(
            name=f"{name}/fed",
            op="Placeholder",
            attr={"dtype": {"type": tf.float32.as_datatype_enum}},
        )
        feeds[f"{name}/fed:0"] = codes
    wanted = [f"{name}:0" for name in names.values()]
    with tf.compat.v1.Session(
        graph=graph_defs.imported(graph_defs.extract(source, nodes, [*wanted, *feeds]))
    ) as session:
        expected = session.run(wanted, feeds)
    steps = [np.abs(codes - theirs) for codes, theirs in zip(actual, expected, strict=True)]
    for name, step in zip(names.values(), steps, strict=True):
        if step.any():
            logging.info("%s differs in %d of %d values", name, np.count_nonzero(step), step.size)
    differing = f"{sum(map(np.count_nonzero, steps))} of {sum(step.size for step in steps)}"
    varying = sum(len(np.unique(codes)) > 10 for codes in actual)
    most = max(step.max() for step in steps)
    return f"{len(steps)} | {varying} | {most:.0f} | {differing} | {', '.join(sorted(floats))}"


def ssd(source: str, data: Path, folder: Path) -> str:
    from object_detection.protos import pipeline_pb2

    config = text_format.Parse(Path(source).read_text(), pipeline_pb2.TrainEvalPipelineConfig())
    training, reader = config.train_config, config.train_input_reader
    training.batch_size, training.num_steps, training.sync_replicas = 4, STEPS, False
    training.fine_tune_checkpoint, config.eval_config.use_moving_averages = "", False
    reader.tf_record_input_reader.input_path[:] = [str(data / "train-0.tfrecord")]
    reader.label_map_path = str(data / "labels.pbtxt")
    config.graph_rewriter.quantization.delay = 1
    # Moving statistics must settle within these few steps, or inference collapses to a constant.
    config.model.ssd.feature_extractor.override_base_feature_extractor_hyperparams = True
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "in.config").write_text(re.sub(r"\bdecay: [\d.]+", "decay: 0.01", str(config)))
    detection("legacy.train", train_dir=folder, pipeline_config_path=folder / "in.config")
    export_ssd(folder / "in.config", folder)
    return compare(
        folder / "tflite_graph.pb", folder / "model.tflite", "normalized_input_image_tensor"
    )


def segmentation(research: str, data: Path, folder: Path) -> str:
    start = folder / "float/model"
    deeplab(
        research,
        "deeplab_float.py",
        dataset_dir=data,
        checkpoint=start,
        size=SIZE,
        steps=1,
        batch_size=4,
    )
    training = {
        "train_crop_size": f"{SIZE},{SIZE}",
        "train_batch_size": 4,
        "training_number_of_steps": STEPS,
    }
    training |= {
        "tf_initial_checkpoint": start,
        "fine_tune_batch_norm": False,
        "quantize_delay_step": 1,
    }
    deeplab(research, "train", train_logdir=folder, dataset_dir=data, **training)
    export_deeplab(research, folder, SIZE)
    return compare(folder / "frozen.pb", folder / "model.tflite", DEEPLAB_INPUT)


def main(_: list[str]) -> None:
    work = Path(WORK.value).resolve()
    fashion_scenes(DATA.value, work / "data", SIZE, 16, 1)
    print("| model | ops | with over 10 levels | most steps off | values off | float ops |")
    print("|---|---|---|---|---|---|", flush=True)
    for path in PIPELINES.value:
        name = Path(path).stem
        print(f"| {name} | {ssd(path, work / 'data', work / name)} |", flush=True)
    if RESEARCH.value:
        print(f"| DeepLab | {segmentation(RESEARCH.value, work / 'data', work / 'deeplab')} |")


if __name__ == "__main__":
    app.run(main)
