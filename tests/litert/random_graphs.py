"""Seeded random networks over the op table."""

import numpy as np
import tensorflow as tf

FUNCTIONS = [
    tf.nn.relu,
    tf.nn.relu6,
    tf.sigmoid,
    tf.tanh,
    tf.nn.silu,
    tf.nn.gelu,
    tf.nn.elu,
    tf.nn.leaky_relu,
    tf.nn.softmax,
    lambda x: tf.nn.gelu(x, True),
    lambda x: x * tf.nn.relu6(x + 3) / 6,
    lambda x: tf.nn.relu6(x + 3) / 6,
    lambda x: tf.clip_by_value(x, -1.0, 0.7),
    lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"),
    lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"),
    lambda x: tf.image.resize(x, [7, 9]),
    lambda x: tf.image.resize(x, [8, 6], "nearest"),
    lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 2], [0, 0]]),
    lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 1], [0, 0]], "SYMMETRIC"),
    lambda x: tf.transpose(x, [0, 2, 1, 3]),
    lambda x: x[:, ::-1, ::2],
    lambda x: tf.tile(x, [1, 1, 2, 1]),
    lambda x: tf.gather(x, [0, 0, x.shape[3] - 1], axis=3),
    lambda x: tf.nn.depth_to_space(tf.concat([x] * 4, 3), 2),
    lambda x: tf.stack(tf.unstack(x, axis=1)[::-1], 2),
    lambda x: x - tf.reduce_mean(x, [1, 2], True),
    lambda x: x + tf.reduce_max(x, 3, True),
    lambda x: x * tf.reduce_sum(x, 1, True),
    lambda x: tf.matmul(x, x, transpose_b=True),
    lambda x: tf.einsum("nhwc,nhvc->nhvw", x, x),
]
JOINS = [tf.add, tf.subtract, tf.multiply, lambda a, b: tf.concat([a, b], 3), tf.maximum]


class RandomGraph(tf.Module):
    """The same seed makes the same choices on every call, and the first call makes the weights."""

    def __init__(self, seed, length=8):
        self.seed, self.length, self.weights = seed, length, []
        self(tf.zeros([1, 10, 10, 3]))

    def _weight(self, *shape, mean=0.0):
        values = self.rng.normal(mean, 1 / np.sqrt(np.prod(shape[:-1] or 9)), shape)
        if self.used == len(self.weights):
            self.weights.append(tf.Variable(np.float32(values), name="weight"))
        self.used += 1
        return self.weights[self.used - 1]

    def _layer(self, x, kinds=9):
        rng, (height, width, channels) = self.rng, x.shape[1:]
        size, stride, outputs = (int(rng.integers(1, most)) for most in (4, 3, 13))
        match rng.integers(kinds):
            case 0:
                x = tf.nn.conv2d(x, self._weight(size, 3, channels, outputs), stride, "SAME")
            case 1:
                x = tf.nn.atrous_conv2d(x, self._weight(3, 3, channels, outputs), 2, "SAME")
            case 2:
                kernel = self._weight(size, size, channels, stride)
                x = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME")
            case 3:
                shape = [tf.shape(x)[0], height * stride, width * stride, outputs]
                kernel = self._weight(size + 1, size + 1, outputs, channels)
                x = tf.nn.conv2d_transpose(x, kernel, shape, stride)
                x.set_shape([None, *shape[1:]])
            case 4:
                x = tf.einsum("nhwc,oc->nhwo", x, self._weight(outputs, channels))
            case 5 if channels > 3:
                mean, variance = tf.nn.moments(x, [3], keepdims=True)
                x = (x - mean) * tf.math.rsqrt(variance + 1e-3) * self._weight(channels, mean=1)
            case 6:
                x = tf.nn.relu(x) - self._weight(channels) * tf.nn.relu(-x)
            case 7:
                x = x + self._weight(height, width, 1)
            case _:
                x = x * self._weight(channels, mean=1)
        return x + self._weight(x.shape[3]) if rng.integers(2) else x

    def __call__(self, x):
        rng = self.rng = np.random.default_rng(self.seed)
        self.used = 0
        x = self._layer(x, kinds=5)
        for _ in range(self.length):
            if np.prod(x.shape[1:]) > 20000:
                x = x[:, :9, :9, :16]
            choice = rng.integers(4)
            if choice == 0:
                x = self._layer(x)
            elif choice == 1:
                a, b = (x @ self._weight(x.shape[3], 6) for _ in range(2))
                x = JOINS[rng.integers(len(JOINS))](a, b)
            else:
                x = FUNCTIONS[rng.integers(len(FUNCTIONS))](x)
        return x
