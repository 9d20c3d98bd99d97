"""A tiny network for each pattern, as `body(layers, x)` on 12x12x3 images."""

import importlib

import numpy as np
import tensorflow as tf


def conv(L, x, **options):
    return L.Conv2D(6, 3, **options)(x)


def apply(L, function, *inputs):
    """TensorFlow's own ops, as a custom layer has them."""

    class Custom(L.Layer):
        def call(self, inputs):
            return function(*inputs)

        def compute_output_shape(self, shapes):
            specs = [tf.TensorSpec(shape) for shape in shapes]
            return tuple(tf.function(function).get_concrete_function(*specs).outputs[0].shape)

    return Custom()(list(inputs))


def after_conv(function):
    return lambda L, x: apply(L, function, conv(L, x))


def of_two(function):
    return lambda L, x: apply(L, function, conv(L, x), conv(L, x))


def activation(name):
    return lambda L, x: conv(L, x, activation=name)


def rows(L, x):
    return L.Reshape((-1, 6))(conv(L, x))


def weighted(L, x, shape, function):
    class Weighted(L.Layer):
        def build(self, _):
            self.w = self.add_weight(name="w", shape=shape, initializer="glorot_normal")

        def call(self, x):
            return function(x, tf.convert_to_tensor(self.w))

    return Weighted()(x)


def own_batch_norm(L, x):
    class Norm(L.Layer):
        def build(self, shape):
            self.gamma, self.beta, self.mean, self.variance = (
                self.add_weight(name=name, shape=shape[-1:], initializer=start, trainable=i < 2)
                for i, (name, start) in enumerate(
                    {"gamma": "ones", "beta": "zeros", "mean": "zeros", "variance": "ones"}.items()
                )
            )

        def call(self, x, training=False):
            mean, variance = self.mean, self.variance
            if training:
                mean = tf.reduce_mean(x, [0, 1, 2])
                variance = tf.reduce_mean(tf.square(x - mean), [0, 1, 2])
                self.mean.assign(0.5 * self.mean + 0.5 * mean)
                self.variance.assign(0.5 * self.variance + 0.5 * variance)
            return (x - mean) / tf.sqrt(variance + 1e-3) * self.gamma + self.beta

    return L.ReLU()(Norm()(conv(L, x)))


def own_layer_norm(x):
    centered = x - tf.reduce_mean(x, -1, keepdims=True)
    return centered / tf.sqrt(tf.reduce_mean(centered**2, -1, keepdims=True) + 1e-5)


def squeeze_and_excite(L, x):
    x = conv(L, x, activation="swish")
    gate = L.Dense(6, "hard_sigmoid")(L.GlobalAveragePooling2D()(x))
    return L.Multiply()([x, L.Reshape((1, 1, 6))(gate)])


def channels_first(L, x):
    first = {"data_format": "channels_first"}
    x = L.Conv2D(6, 3, **first)(L.Permute((3, 1, 2))(x))
    x = L.MaxPool2D(**first)(L.ReLU()(L.BatchNormalization(axis=1)(x)))
    return L.GlobalAveragePooling2D(**first)(L.Conv2D(4, 1, activation="relu", **first)(x))


def attention(L, x):
    x = rows(L, x)
    x = L.Add()([x, L.MultiHeadAttention(2, 4, dropout=0.1)(x, x)])
    return L.Dense(3)(L.LayerNormalization()(x))


def class_token(x, token):
    return tf.concat([tf.tile(token, [tf.shape(x)[0], 1, 1]), x], 1)


def separable(L, x):
    return L.SeparableConv2D(5, 3, 2, depth_multiplier=2, activation="relu")(x)


def one_dimensional(L, x):
    x = L.ReLU()(L.BatchNormalization()(L.Conv1D(5, 3, 2)(rows(L, x))))
    x = L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu")(L.MaxPool1D()(x))
    return L.Conv1DTranspose(3, 3, 2)(L.SeparableConv1D(4, 3)(x))


def transposed(L, x):
    x = L.Conv2DTranspose(5, 3, 2, "same")(conv(L, x, strides=2))
    return L.Conv2DTranspose(4, (2, 3), (2, 1))(L.ReLU()(L.BatchNormalization()(x)))


def preprocessing(L, x):
    x = L.Rescaling(0.5, -1)(x)
    return conv(L, L.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])(x))


def in_a_function(L, x):
    return weighted(L, x, [3, 3, 3, 4], tf.function(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME")))


def prelu(L, x):
    package = importlib.import_module(L.Layer.__module__.partition(".")[0])
    start = package.initializers.RandomUniform(-0.2, 0.5, seed=0)
    return L.PReLU(start, shared_axes=[1, 2])(conv(L, x))


BODIES = {
    "strides": lambda L, x: L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)(
        conv(L, x, strides=(2, 1))
    ),
    "dilation": lambda L, x: L.DepthwiseConv2D(3, padding="same", dilation_rate=3)(
        conv(L, x, dilation_rate=2)
    ),
    "groups": lambda L, x: conv(L, conv(L, x), groups=2),
    "separable": separable,
    "transposed": transposed,
    "1-D": one_dimensional,
    "channels first": channels_first,
    "in a function": in_a_function,
    "pad": lambda L, x: L.MaxPool2D(3, 2)(
        L.ZeroPadding2D(1)(conv(L, L.ZeroPadding2D(((0, 1), (2, 0)))(x)))
    ),
    "average pool": lambda L, x: L.AveragePooling2D(2)(
        L.AveragePooling2D(3, 1, "same")(conv(L, x))
    ),
    "concat": lambda L, x: L.Concatenate()([conv(L, x, activation="relu"), conv(L, x)]),
    "add": lambda L, x: L.ReLU()(L.Add()([conv(L, x), conv(L, x, activation="relu")])),
    "broadcast": lambda L, x: conv(L, x) + L.GlobalAveragePooling2D(keepdims=True)(conv(L, x)),
    "arithmetic": of_two(lambda a, b: tf.maximum(a * b, tf.minimum(a - b, 1 - a))),
    "mean": lambda L, x: L.GlobalAveragePooling2D()(conv(L, x)),
    "reductions": after_conv(
        lambda x: tf.reduce_sum(tf.reduce_min(tf.reduce_max(x, 1), 1), 1, True)
    ),
    "lone relu": lambda L, x: L.ReLU(6.0)(L.MaxPool2D()(conv(L, x))),
    "clamps": of_two(lambda a, b: tf.clip_by_value(a, -0.5, 1) + tf.maximum(b + a, -0.3)),
    "dense": lambda L, x: L.BatchNormalization()(L.Dense(9)(L.Flatten()(L.Dense(5, "relu")(x)))),
    "transposed kernel": lambda L, x: weighted(
        L, L.Flatten()(x), [4, 432], lambda x, w: tf.matmul(x, w, transpose_b=True)
    ),
    "einsum": lambda L, x: L.EinsumDense("abcd,cdef->abef", (12, 2, 3), "relu", "ef")(x),
    "matmul": of_two(lambda a, b: tf.matmul(a, b, transpose_b=True)),
    "attention": attention,
    "lone batch norm": lambda L, x: L.ReLU()(L.BatchNormalization()(conv(L, x, activation="relu"))),
    "lone batch norm on rows": lambda L, x: L.BatchNormalization()(L.Flatten()(conv(L, x))),
    "own batch norm": own_batch_norm,
    "layer norm": lambda L, x: L.LayerNormalization(epsilon=1e-6)(conv(L, x)),
    "layer norm with a large epsilon": lambda L, x: L.LayerNormalization(epsilon=0.5)(rows(L, x)),
    "own layer norm": after_conv(own_layer_norm),
    "preprocessing": preprocessing,
    "layer scale": lambda L, x: weighted(L, conv(L, x), [6], lambda x, w: 2 - x * w),
    "position embedding": lambda L, x: weighted(L, rows(L, x), [100, 6], tf.add),
    "class token": lambda L, x: L.Dense(2)(weighted(L, rows(L, x), [1, 1, 6], class_token)),
    "squeeze and excite": squeeze_and_excite,
    "softmax": activation("softmax"),
    "log softmax": after_conv(tf.nn.log_softmax),
    "sigmoid": lambda L, x: conv(L, conv(L, x, activation="sigmoid")),
    "tanh and elu": lambda L, x: conv(L, conv(L, x, activation="tanh"), activation="elu"),
    "gelu": lambda L, x: apply(L, lambda x: tf.nn.gelu(x, True), conv(L, x, activation="gelu")),
    "hard swish": after_conv(lambda x: x * tf.nn.relu6(x + 3) * 0.16667),
    "leaky relu": lambda L, x: apply(
        L, lambda x: tf.maximum(x, 0.1 * x), L.LeakyReLU()(conv(L, x))
    ),
    "prelu": prelu,
    "reshape": lambda L, x: L.Reshape((-1, 2))(conv(L, x)),
    "slices": after_conv(lambda x: tf.slice(x, [0, 1, 0, 0], [-1, 8, 9, 6])[:, ::-2, 3, ..., None]),
    "split": after_conv(
        lambda x: tf.stack(tf.unstack(tf.multiply(*tf.split(x, 2, -1)), axis=3), 1)
    ),
    "gather": after_conv(lambda x: tf.gather(tf.transpose(x, [0, 3, 1, 2]), [4, 0, 0], axis=1)),
    "pixel shuffle": after_conv(lambda x: tf.nn.depth_to_space(tf.nn.space_to_depth(x, 2) * 2, 2)),
    "mirror pad": after_conv(
        lambda x: tf.pad(x, np.array([[0, 0], [1, 2], [2, 1], [0, 0]]), "REFLECT")
    ),
    "upsampling": lambda L, x: L.UpSampling2D(interpolation="bilinear")(
        L.UpSampling2D()(conv(L, x))
    ),
}
