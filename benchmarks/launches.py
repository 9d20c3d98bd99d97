"""Counts what a TF1 step of SSDLite launches on a GPU, in float and quantized. It needs no GPU.

    python benchmarks/launches.py --ssdlite_config FILE

The graph is rewritten as for a GPU. Ops that run no kernel, such as identities, are left out.
"""

from collections import Counter
from unittest import mock

from absl import app
from tf1_step_time import CONFIG, ssdlite, tensorflow_1

FREE = {
    "Const",
    "Identity",
    "IdentityN",
    "NoOp",
    "StopGradient",
    "Reshape",
    "Squeeze",
    "ExpandDims",
}
FREE |= {
    "VariableV2",
    "VarHandleOp",
    "ReadVariableOp",
    "Shape",
    "ShapeN",
    "_Retval",
    "_Send",
    "_Recv",
}


def launches(quantized: bool) -> Counter:
    tf = tensorflow_1()
    from tensorflow.python.grappler import tf_optimizer

    import qat

    with tf.Graph().as_default() as graph:
        loss = ssdlite(CONFIG.value, True)
        if quantized:
            with mock.patch("qat.rewriters.lowering.runs_on_cpu", return_value=False):
                qat.create_training_graph()
        step = tf.train.MomentumOptimizer(1e-5, 0.9).minimize(
            loss + tf.losses.get_regularization_loss()
        )
        tf.add_to_collection("train_op", tf.group(step, tf.get_collection(tf.GraphKeys.UPDATE_OPS)))
    meta = tf.train.export_meta_graph(graph=graph, collection_list=["train_op"])
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.remapping = 2  # Off: its fusions depend on the device.
    nodes = tf_optimizer.OptimizeGraph(config, meta).node
    counts = Counter()
    for node in (node for node in nodes if node.op not in FREE):
        is_cluster = node.attr["_XlaMustCompile"].b
        counts["compiled clusters" if is_cluster else node.op] += 1
    return counts


def main(_: list[str]) -> None:
    for name, quantized in (("float", False), ("qat", True)):
        counts = launches(quantized)
        print(f"{name}: {counts.total()} launches; {dict(counts.most_common(12))}", flush=True)


if __name__ == "__main__":
    app.run(main)
