"""A small TF1 model with the things that real ones have."""

import contextlib
from collections import Counter

import tensorflow as tf

import qat
from tests.helpers import images

v1 = tf.compat.v1
X = images(8)


def _weights(shape):
    return v1.get_variable(
        "weights", shape, initializer=v1.random_normal_initializer(0, 0.3, seed=1)
    )


class Model:
    """With `clones`, their name scopes, it is a training graph; otherwise an inference graph."""

    def __init__(self, clones=None, resource=False, updates="collected", width=8):
        self.graph, self._width = tf.Graph(), width
        self._updates = updates if clones else "frozen"
        with self.graph.as_default():
            self.images = v1.placeholder(tf.float32, [None, 12, 12, 3], "images")
            batches = tf.split(self.images, len(clones)) if clones else [self.images]
            losses = []
            for scope, batch in zip(clones or [""], batches, strict=True):
                with (
                    v1.name_scope(scope or None),
                    v1.variable_scope(
                        "", reuse=v1.AUTO_REUSE, use_resource=resource, auxiliary_name_scope=False
                    ),
                ):
                    losses.append(self._clone(tf.multiply(batch, 0.5, "preprocess")))
            self.loss = tf.add_n(losses)
            self.summaries = v1.summary.merge_all()
            self.update_ops = v1.get_collection(v1.GraphKeys.UPDATE_OPS)[:4]

    def _batch_norm(self, x):
        vectors = [
            v1.get_variable(
                name,
                x.shape[-1],
                initializer=v1.constant_initializer(value),
                trainable="moving" not in name,
            )
            for name, value in {
                "gamma": 1,
                "beta": 0.1,
                "moving_mean": 0,
                "moving_variance": 1,
            }.items()
        ]
        if self._updates == "frozen":
            return v1.nn.fused_batch_norm(x, *vectors, is_training=False)[0]
        y, *batch = v1.nn.fused_batch_norm(x, *vectors[:2])
        updates = [v1.assign_sub(v, (v - b) * 0.1) for v, b in zip(vectors[2:], batch, strict=True)]
        if self._updates == "collected":
            self.graph.get_collection_ref(v1.GraphKeys.UPDATE_OPS).extend(updates)
            return y
        with tf.control_dependencies(updates):
            return tf.identity(y)

    def _head(self, x):
        with v1.variable_scope("head"):
            x = tf.nn.conv2d(x, _weights([1, 1, self._width, 2]), 1, "SAME")
            return tf.nn.bias_add(x, v1.get_variable("biases", initializer=[0.1, -0.2]))

    def _clone(self, x):
        with v1.variable_scope("net"):
            with v1.variable_scope("stem"):
                inner = tf.nn.conv2d(x, _weights([3, 3, 3, self._width]), 1, "SAME")
                relu = tf.nn.relu6(tf.identity(self._batch_norm(inner)))
            with v1.variable_scope("dilated"):
                x = tf.nn.depthwise_conv2d(
                    relu, _weights([3, 3, self._width, 1]), [1] * 4, "SAME", dilations=[2, 2]
                )
                norm = self._batch_norm(x)
            with v1.variable_scope("bare"):
                bare = tf.nn.conv2d(norm, _weights([1, 1, self._width, self._width]), 1, "SAME")
            total = bare + relu
            pooled = tf.nn.avg_pool2d(total, 2, 2, "SAME")
            heads = [self._head(total), self._head(pooled)]
            logits = tf.concat([tf.reshape(h, [-1, h.shape[1] * h.shape[2], 2]) for h in heads], 1)
        tf.identity(logits, "logits")
        v1.summary.histogram("inner", inner)
        v1.summary.scalar("mean", tf.reduce_mean(x))
        self.held = {"inner": inner, "relu": relu, "norm": norm, "bare": bare, "total": total}
        self.held |= {"pooled": pooled, "head": heads[0], "logits": logits}
        with v1.name_scope("Loss"):
            mixed = tf.matmul(tf.sigmoid(logits), tf.constant([[1.0, 2], [0, 1]]))
            return tf.reduce_mean(tf.square(mixed - 0.3))

    def feed(self):
        return {self.images: 2 * X}

    def variables(self):
        return {v.op.name: v for v in self.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)}

    @contextlib.contextmanager
    def session(self, checkpoint=None):
        with self.graph.as_default(), v1.Session() as session:
            if checkpoint:
                qat.restore(session, checkpoint)
            else:
                session.run(v1.global_variables_initializer())
            yield session

    def executed(self, fetches, *parts):
        """How often each type of op with one of these parts in its name runs."""
        metadata = v1.RunMetadata()
        with self.session() as session:
            session.run(fetches, self.feed(), v1.RunOptions(output_partition_graphs=True), metadata)
        types = (
            node.op.removeprefix("_MklNative") for g in metadata.partition_graphs for node in g.node
        )
        return Counter(name for name in types if any(part in name for part in parts))

    def freeze(self, session, path):
        frozen = v1.graph_util.convert_variables_to_constants(
            session, self.graph.as_graph_def(), ["logits"]
        )
        path.write_bytes(frozen.SerializeToString())


def train(model, steps, save_to=None, start_from=None):
    """Returns the variables' values by name."""
    with model.graph.as_default():
        optimizer = v1.train.MomentumOptimizer(0.05, 0.9)
        step = optimizer.minimize(model.loss, v1.train.get_or_create_global_step())
    with model.session(start_from) as session:
        for _ in range(steps):
            session.run([step, model.update_ops], model.feed())
        if save_to:
            v1.train.Saver().save(session, str(save_to))
        return session.run(model.variables())
