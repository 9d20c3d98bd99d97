"""Rearrangements that bring a tensor into the layout of the device's op, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

Sizes = tuple[int | None, ...]


@dataclass(frozen=True)
class Transposition:
    order: tuple[int, ...]

    def sizes(self, before: Sequence[int | None]) -> Sizes:
        return tuple(before[axis] for axis in self.order)

    def inverse(self, before: Sequence[int | None] = ()) -> "Transposition":
        return Transposition(tuple(map(self.order.index, range(len(self.order)))))

    def moved(self, axes: Sequence[int], before: Sequence[int | None]) -> tuple[int, ...] | None:
        """Where `axes` end up, or None if they do not stay together and in order."""
        after = tuple(map(self.order.index, axes))
        return after if after == tuple(range(after[0], after[-1] + 1)) else None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(x, self.order)


@dataclass(frozen=True)
class Reshaping:
    """One unknown size takes what is left. Several are the input's unknown sizes, in order."""

    after: Sizes

    def sizes(self, before: Sequence[int | None]) -> Sizes:
        return self.after

    def inverse(self, before: Sequence[int | None]) -> "Reshaping":
        return Reshaping(tuple(before))

    def moved(self, axes: Sequence[int], before: Sequence[int | None]) -> tuple[int, ...] | None:
        inner, count = _product(before[axes[-1] + 1 :]), _product([before[a] for a in axes])
        for end in range(len(self.after), 0, -1):
            if inner and _product(self.after[end:]) == inner:
                for start in range(end - 1, -1, -1):
                    if count and _product(self.after[start:end]) == count:
                        return tuple(range(start, end))
        return None

    def sources(self, before: Sequence[int | None]) -> list[int | None]:
        """For each size, the input's axis that has it, if it has to be read at run time."""
        unknown = (axis for axis, size in enumerate(before) if size is None)
        several = self.after.count(None) > 1
        return [next(unknown) if size is None and several else None for size in self.after]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        pairs = zip(self.after, self.sources(x.shape), strict=True)
        sizes = [(size or -1) if axis is None else tf.shape(x)[axis] for size, axis in pairs]
        return tf.reshape(x, sizes)


def _product(sizes: Sequence[int | None]) -> int:
    """0 if any is unknown."""
    return math.prod(size or 0 for size in sizes)


Move = Transposition | Reshaping
View = tuple[Move, ...]


def sizes_of(tensor: tf.Tensor) -> Sizes:
    return tuple(tensor.shape)


def sizes_after(view: View, sizes: Sizes) -> Sizes:
    for move in view:
        sizes = move.sizes(sizes)
    return sizes


def inverse(view: View, sizes: Sizes) -> View:
    moves = []
    for move in view:
        moves.append(move.inverse(sizes))
        sizes = move.sizes(sizes)
    return tuple(reversed(moves))


def applied(view: View, x: tf.Tensor) -> tf.Tensor:
    for move in view:
        x = move(x)
    return x


def transposing(order: Sequence[int]) -> View:
    return () if list(order) == sorted(order) else (Transposition(tuple(order)),)


def reshaping(before: Sizes, after: Sizes) -> View:
    return () if before == after else (Reshaping(after),)


def as_image(sizes: Sizes, channel_axis: int) -> View | None:
    """To rank 4 with the channels last, or None if too many sizes are unknown."""
    others = [axis for axis in range(len(sizes)) if axis != channel_axis]
    view = transposing([*others, channel_axis])
    *pixels, channels = sizes = sizes_after(view, sizes)
    if len(pixels) > 3:
        if pixels.count(None) > 1:
            return None
        pixels = [_product(pixels) or None]
    image = (*pixels, *[1] * (3 - len(pixels)), channels)
    return (*view, *reshaping(sizes, image)) if channels else None
