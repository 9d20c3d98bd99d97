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
