"""Float TF1 models as users have them on disk."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
KERNEL, HEAD = (np.float32(RNG.normal(0, 0.3, shape)) for shape in ([3, 3, 3, 3], [3, 4]))
NORM = np.float32(RNG.uniform(0.5, 1.5, [4, 3]))  # Gamma, beta, mean, variance.


def expected_logits(x):
    gamma, beta, mean, variance = NORM
    for _ in range(2):
        x = tf.nn.conv2d(x, KERNEL, 1, "SAME").numpy()
        x = np.clip((x - mean) / np.sqrt(variance + 1e-3) * gamma + beta, 0, 6)
    return x.max((1, 2)) @ HEAD


def messy_frozen_graph(tail=None):
    """Everything that old tools leave behind. `tail` gets the logits."""
    with tf.Graph().as_default() as graph, tf.device("/job:worker/device:GPU:3"):
        x = v1.placeholder(tf.float32, [None, None, None, 3], "image")
        training = v1.placeholder_with_default(False, [], "is_training")
        with tf.control_dependencies([tf.debugging.Assert(tf.size(x) > 0, [x])]):
            x = tf.identity(tf.identity(x))
        shared = tf.identity(tf.constant(KERNEL, name="weights"), "weights/read")
        vectors = [tf.constant(vector) for vector in NORM]
        x = tf.debugging.check_numerics(tf.nn.conv2d(x, shared, 1, "SAME", name="one/conv"), "")
        x = tf.raw_ops.FusedBatchNorm(
            x=x,
            **dict(zip(("scale", "offset", "mean", "variance"), vectors, strict=True)),
            epsilon=1e-3,
            is_training=False,
        )[0]
        x = tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 6.0)
        x = tf.identity(tf.nn.conv2d(x, shared, 1, "SAME", name="two/conv"), "old_norm")
        x = tf.reduce_max(tf.nn.relu6(x), [1, 2])
        dropped, kept = tf.raw_ops.Switch(data=x, pred=training)[::-1]
        x = tf.raw_ops.Merge(inputs=[tf.nn.dropout(dropped, 0.5), tf.identity(kept)])[0]
        logits = tf.matmul(x, HEAD, name="logits")
        if tail:
            tail(logits)
    graph_def = graph.as_graph_def(add_shapes=True)
    nodes = {node.name: node for node in graph_def.node}
    nodes["weights/read"].attr["_class"].list.s.append(b"loc:@removed_long_ago")
    old = nodes["old_norm"]
    old.op = "BatchNormWithGlobalNormalization"
    old.input.extend(vectors[index].op.name for index in (2, 3, 1, 0))
    old.attr["variance_epsilon"].f, old.attr["scale_after_normalization"].b = 1e-3, True
    graph_def.node.append(nodes["weights"])
    return graph_def


def looped_suppression(logits):
    """Per-image post-processing in a TF1 loop over TensorArrays."""

    def suppress(scores):
        boxes = tf.constant([[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3], [4, 4, 5, 5]])
        return tf.gather(scores, tf.image.non_max_suppression(boxes, scores, 1))

    v1.disable_control_flow_v2()
    try:
        tf.identity(tf.map_fn(suppress, tf.exp(logits)), "detections")
    finally:
        v1.enable_control_flow_v2()


def save_training_checkpoint(prefix, resource):
    """With an optimizer, summaries and an op of tf.contrib's, and with no collections."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 12, 12, 3], "image")
        kernel, head = (v1.Variable(value, use_resource=resource) for value in (KERNEL, HEAD))
        for _ in range(2):
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
            x = tf.nn.relu6(v1.nn.fused_batch_norm(x, *NORM, epsilon=1e-3, is_training=False)[0])
        logits = tf.matmul(tf.reduce_max(x, [1, 2]), head, name="logits")
        loss = tf.reduce_mean(tf.square(logits - v1.placeholder(tf.float32, [None, 4], "labels")))
        v1.summary.scalar("loss", loss)
        v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, str(prefix), write_meta_graph=False)
        meta = saver.export_meta_graph()
    meta.collection_def.clear()
    meta.graph_def.node.add(
        name="augment", op="ImageProjectiveTransformFromContrib", input=["image"]
    )
    prefix.with_suffix(".meta").write_bytes(meta.SerializeToString())
