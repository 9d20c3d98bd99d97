"""Writes full-size TF1 models with random weights, as users have them on disk."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from applications import settle

v1, layers = tf.compat.v1, keras.layers
ANCHORS, CLASSES, DETECTIONS = 9, 20, 100


def inception() -> keras.Model:
    return keras.applications.InceptionV3(weights=None)


def retinanet(size: int = 320) -> keras.Model:
    backbone = keras.applications.ResNet50(False, None, input_shape=(size, size, 3))
    names = ("conv5_block3_out", "conv4_block6_out", "conv3_block4_out")
    top, *others = (backbone.get_layer(name).output for name in names)
    merged = [layers.Conv2D(256, 1)(top)]
    for features in others:
        merged.append(layers.Conv2D(256, 1)(features) + layers.UpSampling2D()(merged[-1]))
    pyramid = [layers.Conv2D(256, 3, padding="same")(x) for x in merged[::-1]]
    pyramid.append(layers.Conv2D(256, 3, 2, "same")(top))
    pyramid.append(layers.Conv2D(256, 3, 2, "same")(layers.ReLU()(pyramid[-1])))
    outputs = []
    for name, width, activation in (
        ("regression", 4, None),
        ("classification", CLASSES, "sigmoid"),
    ):
        stack = [layers.Conv2D(256, 3, padding="same", activation="relu") for _ in range(4)]
        stack += [layers.Conv2D(ANCHORS * width, 3, padding="same", activation=activation)]
        head = keras.Sequential([*stack, layers.Reshape((-1, width))])
        outputs.append(layers.Concatenate(1, name=name)(list(map(head, pyramid))))
    return keras.Model(backbone.input, outputs)


def detections(regression: tf.Tensor, classification: tf.Tensor) -> None:
    def one_image(pair):
        boxes, scores = pair[0], tf.reduce_max(pair[1], 1)
        kept = tf.image.non_max_suppression(boxes, scores, DETECTIONS)
        found = tf.gather(tf.concat([boxes, scores[:, None]], 1), kept)
        return tf.pad(found, [[0, DETECTIONS - tf.size(kept)], [0, 0]])

    anchors = np.random.default_rng(0).uniform(0, 320, regression.shape[1:]).astype(np.float32)
    boxes = anchors + regression * 0.2 * anchors
    tf.identity(
        tf.map_fn(one_image, (boxes, classification), fn_output_signature=tf.float32), "detections"
    )


def write(name: str, images: np.ndarray, folder: Path) -> None:
    """NAME.pb, and a checkpoint NAME whose .meta has no collections."""
    build = globals()[name]
    keras.utils.set_random_seed(0)
    settle(model := build(), tf.image.resize(images, model.input_shape[1:3]))
    weights = model.get_weights()
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph, v1.Session().as_default() as session:
        keras.backend.set_learning_phase(0)
        model = build()
        session.run(v1.global_variables_initializer())
        model.set_weights(weights)
        end = "detections" if name == "retinanet" else model.output.op.name
        if name == "retinanet":
            detections(*model.outputs)
        saver = v1.train.Saver()
        saver.save(session, str(folder / name), write_meta_graph=False)
        meta = saver.export_meta_graph()
        meta.collection_def.clear()
        (folder / f"{name}.meta").write_bytes(meta.SerializeToString())
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), [end])
    v1.enable_control_flow_v2()
    (folder / f"{name}.pb").write_bytes(frozen.SerializeToString())
