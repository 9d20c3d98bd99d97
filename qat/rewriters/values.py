"""A quantized activation while a graph is being rewritten."""

from collections.abc import Sequence

import tensorflow as tf

from qat.grid import Grid
from qat.kernels.interface import Backend, Edge


class Value:
    """Has the backend's edge or float32 values on its grid, and makes the other once, on demand."""

    def __init__(
        self, backend: Backend, shape: tf.TensorShape, grid: Grid, known: Edge | tf.Tensor
    ) -> None:
        self._backend, self.shape, self.grid = backend, shape, grid
        self._edge = known if isinstance(known, Edge) else None
        self._floats = None if isinstance(known, Edge) else known
        self.stretch = 1.0  # How far dropout has stretched the plan's grid.
        self.unpadded: tuple[Value, tuple[int, ...]] | None = None  # Lets a convolution pad itself.

    @property
    def edge(self) -> Edge:
        if self._edge is None:
            with tf.name_scope("input"):
                self._edge = self._backend.quantize(self._floats, self.grid).edge
        return self._edge

    @property
    def floats(self) -> tf.Tensor:
        if self._floats is None:
            self._floats = self._backend.dequantize(self.edge)
            self._floats.set_shape(self.shape)
        return self._floats

    def after(self, controls: Sequence[tf.Operation]) -> "Value":
        """The same value, but whatever reads it makes `controls` run first."""
        if not controls:
            return self
        with tf.control_dependencies(controls):
            grid = Grid(tf.identity(self.grid.packed))
            known = Edge(self._edge.data, grid) if self._edge else tf.identity(self._floats)
        value = Value(self._backend, self.shape, grid, known)
        value.stretch = self.stretch
        return value
