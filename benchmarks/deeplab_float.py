"""Trains a float DeepLab from scratch, as a start for the benchmarks. Run it under `qat run`.

DeepLab's train.py fixes batch norm's decay at 0.997 and above, which a short run cannot settle.
"""

import os
import sys

import tensorflow as tf

sys.path.insert(0, os.getcwd())
from deeplab import common, model
from deeplab.datasets import data_generator
from deeplab.utils import train_utils

flags = tf.app.flags
flags.DEFINE_string("dataset_dir", None, "")
flags.DEFINE_string("checkpoint", None, "The prefix to write.")
flags.DEFINE_integer("size", None, "")
flags.DEFINE_integer("batch_size", 16, "")
flags.DEFINE_integer("steps", None, "")
flags.DEFINE_integer("output_stride", 16, "")
SETTLING_STEPS = 10


def main(_: list[str]) -> None:
    given, crop = flags.FLAGS, [flags.FLAGS.size] * 2
    data = data_generator.Dataset(
        "pascal_voc_seg", "train", given.dataset_dir, given.batch_size, crop,
        model_variant=given.model_variant, is_training=True,
        should_shuffle=True, should_repeat=True,
    )  # fmt: skip
    batch = data.get_one_shot_iterator().get_next()
    options = common.ModelOptions(
        {"semantic": data.num_of_classes}, crop, None, given.output_stride
    )
    logits = model.multi_scale_logits(batch[common.IMAGE], options, None, 4e-5, True, True)[
        "semantic"
    ]
    train_utils.add_softmax_cross_entropy_loss_for_each_scale(
        logits, batch[common.LABEL], data.num_of_classes, data.ignore_label
    )
    step = tf.train.get_or_create_global_step()
    optimizer = tf.train.AdamOptimizer(tf.train.cosine_decay(5e-3, step, given.steps))
    train = optimizer.minimize(tf.losses.get_total_loss(), step)

    variables = {variable.op.name: variable for variable in tf.model_variables()}
    statistics = {}
    for op in tf.get_default_graph().get_operations():
        if op.type == "FusedBatchNormV3":
            scope = next(
                name for name in variables if op.inputs[2].op.name.startswith(name)
            ).removesuffix("beta")
            statistics |= {
                f"{scope}moving_mean": op.outputs[1],
                f"{scope}moving_variance": op.outputs[2],
            }
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(given.steps):
            session.run(train)
        seen = [session.run(statistics) for _ in range(SETTLING_STEPS)]
        for name in statistics:
            variables[name].load(sum(one[name] for one in seen) / len(seen), session)
        os.makedirs(os.path.dirname(given.checkpoint), exist_ok=True)
        tf.train.Saver(variables).save(session, given.checkpoint, write_meta_graph=False)


if __name__ == "__main__":
    tf.app.run()
