"""Trains with the real tf.contrib.quantize on TensorFlow 1.15, or evaluates under `qat run`."""

import sys

import numpy as np
import tensorflow as tf

slim = tf.contrib.slim
IMAGES = np.random.RandomState(0).normal(size=(16, 12, 12, 3)).astype(np.float32)


def net(x, training):
    normalised = {"normalizer_fn": slim.batch_norm, "activation_fn": tf.nn.relu6}
    with slim.arg_scope([slim.batch_norm], is_training=training, decay=0.5, scale=True):  # noqa: SIM117
        with (
            tf.variable_scope("net"),
            slim.arg_scope([slim.conv2d, slim.separable_conv2d], **normalised),
        ):
            x = slim.conv2d(x, 8, 3, scope="stem")
            with tf.variable_scope("block"):
                y = slim.separable_conv2d(x, None, 3, 1, scope="depthwise")
                x += slim.conv2d(y, 8, 1, activation_fn=None, scope="project")
            return slim.conv2d(
                x, 4, 1, activation_fn=tf.identity, normalizer_fn=None, scope="logits"
            )


def train(checkpoint):
    loss = 0
    for clone in range(2):
        with (
            tf.name_scope(f"clone_{clone}"),
            tf.variable_scope(tf.get_variable_scope(), reuse=clone > 0),
        ):
            loss += tf.reduce_mean(
                tf.square(net(tf.constant(IMAGES[clone::2]), True) - IMAGES[clone::2, ..., :1])
            )
    tf.contrib.quantize.create_training_graph(quant_delay=5)
    step = tf.train.GradientDescentOptimizer(1e-3).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(20):
            session.run([step, tf.get_collection(tf.GraphKeys.UPDATE_OPS, "clone_0")])
        tf.train.Saver().save(session, checkpoint)


def evaluate(checkpoint, quantized):
    with tf.Graph().as_default(), tf.Session() as session:
        logits = net(tf.constant(IMAGES), False)
        if quantized:
            tf.contrib.quantize.create_eval_graph()
        tf.train.Saver().restore(session, checkpoint)
        return session.run(logits)


if sys.argv[1] == "train":
    train(sys.argv[2])
else:
    np.save(sys.argv[3], [evaluate(sys.argv[2], quantized) for quantized in (False, True)])
