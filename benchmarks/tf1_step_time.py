"""Times training steps of the real TF1 clients in float and quantized, and the rewrite itself.

python benchmarks/tf1_step_time.py --ssdlite_config FILE --research DIR
"""

import functools
import os
import sys
import time

from absl import app, flags
from interleave import Clock, Contender, print_table, race

CONFIG = flags.DEFINE_string("ssdlite_config", None, "ssdlite_mobilenet_v2_coco.config")
RESEARCH = flags.DEFINE_string("research", None, "tensorflow/models' research folder, for DeepLab.")
TURNS = flags.DEFINE_integer("turns", 5, "How many turns each method gets.")
BATCH = 4


def tensorflow_1():
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    from qat import api  # noqa: F401  It must see TensorFlow 2's names.
    from qat.integrations import aliases

    if "tensorflow.contrib" not in sys.modules:
        aliases.install(tf2=False)
        sys.modules["tensorflow"].logging.set_verbosity("ERROR")
    return sys.modules["tensorflow"]


def ssdlite(path: str, training: bool):
    tf = tensorflow_1()
    from object_detection.builders import model_builder
    from object_detection.utils import config_util

    model = model_builder.build(config_util.get_configs_from_pipeline_file(path)["model"], training)
    images, shapes = model.preprocess(tf.random_uniform([BATCH, 300, 300, 3], 0, 255))
    boxes = tf.constant([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.9]])
    model.provide_groundtruth([boxes] * BATCH, [tf.one_hot([1, 2], model.num_classes)] * BATCH)
    return tf.add_n(list(model.loss(model.predict(images, shapes), shapes).values()))


def deeplab(research: str, training: bool):
    tf = tensorflow_1()
    sys.path.insert(0, research)
    from deeplab import common, model
    from deeplab.utils import train_utils

    flags.FLAGS(["", "--model_variant=mobilenet_v2"])
    options = common.ModelOptions({"semantic": 21}, [513, 513], output_stride=16)
    images = tf.random_uniform([BATCH, 513, 513, 3], 0, 255)
    labels = tf.random_uniform([BATCH, 513, 513, 1], 0, 21, tf.int32)
    logits = model.multi_scale_logits(
        images, options, None, is_training=training, fine_tune_batch_norm=training
    )
    train_utils.add_softmax_cross_entropy_loss_for_each_scale(logits["semantic"], labels, 21, 255)
    return tf.losses.get_losses()[-1]


def train(build, quantized: bool, clock: Clock) -> None:
    tf = tensorflow_1()
    import qat

    loss = build(True)
    clock.start()
    if quantized:
        qat.create_training_graph()
    step = tf.train.MomentumOptimizer(1e-5, 0.9).minimize(
        loss + tf.losses.get_regularization_loss()
    )
    step = tf.group(step, tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        while True:
            session.run(step)
            clock.tick()


def time_rewriting(build) -> None:
    tf = tensorflow_1()
    import qat

    for clones, training in ((1, True), (2, True), (4, True), (1, False)):
        with tf.Graph().as_default():
            for clone in range(clones):
                with (
                    tf.name_scope(f"clone_{clone}"),
                    tf.variable_scope(tf.get_variable_scope(), reuse=clone > 0),
                ):
                    build(training)
            start = time.perf_counter()
            (qat.create_training_graph if training else qat.create_eval_graph)()
            graph = f"training graph, {clones} clones" if training else "eval graph"
            print(f"rewriting the {graph}: {time.perf_counter() - start:.2f} s", flush=True)


def main(_: list[str]) -> None:
    models = {"SSDLite": (ssdlite, CONFIG.value), "DeepLab": (deeplab, RESEARCH.value)}
    builds = {name: functools.partial(*parts) for name, parts in models.items() if parts[1]}
    for name, build in builds.items() if TURNS.value else ():
        contenders = {
            "float32": Contender(functools.partial(train, build, False)),
            "float32+onednn": Contender(
                functools.partial(train, build, False), {"TF_ENABLE_ONEDNN_OPTS": "1"}
            ),
            "qat": Contender(functools.partial(train, build, True)),
        }
        print_table(name, race(contenders, TURNS.value))
    for name, build in builds.items():
        print(f"\n{name}\n")
        time_rewriting(build)


if __name__ == "__main__":
    app.run(main)
