"""Narrows a range to where rounding and clipping together have the least squared error."""

import numpy as np
import tensorflow as tf

VALUES_PER_BATCH, _MOST_BATCHES = 2048, 64
_BINS, _SHARES = 1024, np.linspace(1, 0.04, 49)


def some_values(tensor: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(tensor, [-1])
    places = tf.random.stateless_uniform(
        [VALUES_PER_BATCH], [0, 0], 0, tf.size(flat, tf.int64), tf.int64
    )
    return tf.gather(flat, places)


class Thinned:
    """Keeps a bounded, evenly spread part of a stream."""

    def __init__(self) -> None:
        self.items: list[np.ndarray] = []
        self._seen, self._stride = 0, 1

    def add(self, item: np.ndarray) -> None:
        if self._seen % self._stride == 0:
            self.items.append(item)
        self._seen += 1
        if len(self.items) > _MOST_BATCHES:
            self.items, self._stride = self.items[::2], 2 * self._stride


def narrowed(values: np.ndarray, low: float, high: float, bits: int) -> tuple[float, float]:
    if high <= low:
        return low, high
    counts, edges = np.histogram(values[values != 0], _BINS, (low, high))  # A grid always holds 0.
    centers, top = (edges[1:] + edges[:-1]) / 2, 2**bits - 1
    lows, highs = (
        x.reshape(-1, 1) for x in np.meshgrid(np.unique(low * _SHARES), np.unique(high * _SHARES))
    )
    step = (highs - lows) / top
    zero_point = np.rint(-lows / step)
    rounded = np.clip(np.rint(centers / step), -zero_point, top - zero_point) * step
    best = np.argmin(np.square(rounded - centers) @ counts)
    return lows[best, 0], highs[best, 0]
