"""Trains with the real tf.contrib.quantize on TensorFlow 1.15, or evaluates under `qat run`."""

import sys

import numpy as np
import tensorflow as tf

slim = tf.contrib.slim
IMAGES = np.random.RandomState(0).normal(size=(16, 12, 12, 3)).astype(np.float32)


def net(x, training):
    normalised = {
        "normalizer_fn": slim.batch_norm,
        "normalizer_params": {"is_training": training, "decay": 0.5, "scale": True},
    }
    with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
        x = slim.conv2d(x, 8, 3, activation_fn=tf.nn.relu6, scope="stem", **normalised)
        with tf.variable_scope("block"):
            y = slim.separable_conv2d(x, None, 3, 1, scope="depthwise", **normalised)
            x += slim.conv2d(y, 8, 1, activation_fn=tf.identity, scope="project", **normalised)
        return slim.conv2d(x, 4, 1, activation_fn=tf.identity, scope="logits")


def train(checkpoint):
    loss = 0
    for clone in range(2):
        with tf.name_scope(f"clone_{clone}"):
            images = tf.constant(IMAGES[clone::2])
            loss += tf.reduce_mean(tf.square(net(images, True) - images[..., :1]))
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
