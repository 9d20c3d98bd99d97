import re

from tests.helpers import run_qat

SCRIPT = """
import sys
import tensorflow as tf
from tensorflow.contrib import quantize, rnn
from tensorflow.contrib.image.python.ops import image_ops

x = tf.placeholder(tf.float32, [1, 8, 8, 3])
y = tf.contrib.slim.conv2d(x, 4, 3, normalizer_fn=tf.contrib.slim.batch_norm, scope="first")
print(sys.argv[1:], quantize.create_training_graph(quant_delay=5))

class Cell(rnn.RNNCell):
    pass

image_ops.rotate(x, 1)
"""


def test_a_tf1_script_runs_until_it_uses_what_is_gone(tmp_path):
    (tmp_path / "old.py").write_text(SCRIPT)
    output = run_qat("run", tmp_path / "old.py", "--help", "-x", fails=True)
    assert "['--help', '-x']" in output
    assert "first  conv + batch norm + relu" in output
    assert output.endswith(
        "qat: the script uses tensorflow.contrib.image.python.ops.image_ops.rotate, which is not "
        "there; `qat run` does not supply it\n"
    )


def test_a_missing_script():
    assert "neither a file nor a module" in run_qat("run", "no/such.py", fails=True)
    assert "neither a file nor a module" in run_qat("run", "json.nothing", fails=True)


SLIM_IDIOMS = """
import sys
import numpy as np
import tensorflow as tf
slim, quantize = tf.contrib.slim, tf.contrib.quantize
images = np.random.RandomState(0).normal(size=(16, 6, 6, 3)).astype(np.float32)

def net(training):
    with slim.arg_scope([slim.batch_norm], is_training=training, decay=0.5):
        x = slim.conv2d(tf.constant(images), 4, 3, normalizer_fn=slim.batch_norm)
        x = slim.conv2d(x, 4, 3, activation_fn=None)
        x = slim.batch_norm(slim.dropout(x, 0.95, is_training=training is True))
        x = slim.fully_connected(slim.flatten(x), 8, normalizer_fn=slim.batch_norm)
        x = slim.fully_connected(x, 5)
        return slim.batch_norm(x, fused=False, is_training=training is True)

for switch in (False, True):
    with tf.Graph().as_default(), tf.Session() as session:
        loss = tf.reduce_mean(net(tf.placeholder_with_default(True, []) if switch else True) ** 2)
        quantize.create_training_graph()
        step = slim.learning.create_train_op(loss, tf.train.GradientDescentOptimizer(1e-4))
        session.run(tf.global_variables_initializer())
        for _ in range(15):
            session.run(step)
        tf.train.Saver().save(session, sys.argv[1])
    outputs = []
    for quantized in (False, True):
        with tf.Graph().as_default(), tf.Session() as session:
            y = net(False)
            assert not quantized or all(row.quantized for row in quantize.create_eval_graph())
            tf.train.Saver().restore(session, sys.argv[1])
            outputs.append(session.run(y))
    print("error", np.linalg.norm(outputs[1] - outputs[0]) / np.linalg.norm(outputs[0]))
"""


def test_slims_batch_norms_train_the_ranges_that_evaluation_needs(tmp_path):
    (tmp_path / "idioms.py").write_text(SLIM_IDIOMS)
    errors = re.findall(r"error (\S+)", run_qat("run", tmp_path / "idioms.py", tmp_path / "model"))
    assert [0 < float(error) < 0.15 for error in errors] == [True, True]


MONITORED = """
import sys
import tensorflow as tf

def train(quantized, last_step):
    with tf.Graph().as_default():
        numbers = tf.data.Dataset.range(99).make_one_shot_iterator()
        if quantized == "with the iterator":
            saveable = tf.data.experimental.make_saveable_from_iterator(numbers)
            tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
        loss = tf.reduce_sum(tf.layers.dense(tf.ones([1, 2]), 2))
        if quantized:
            tf.contrib.quantize.create_training_graph()
        step = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
        fetches, hooks = [numbers.get_next(), step], [tf.train.StopAtStepHook(last_step=last_step)]
        folder = sys.argv[1] + str(quantized == "with the iterator")
        with tf.train.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks) as session:
            while not session.should_stop():
                number = session.run(fetches)[0]
        return number

train("with the iterator", 3)
print("resumed at", train("with the iterator", 4))
train(False, 3)
train(True, 3)
"""


def test_monitored_sessions_resume_whole_and_refuse_to_train_nothing(tmp_path):
    (tmp_path / "train_v2.py").write_text(MONITORED)
    output = run_qat("run", tmp_path / "train_v2.py", tmp_path / "run", fails=True)
    assert "resumed at 3" in output
    assert "nothing would be trained" in output
