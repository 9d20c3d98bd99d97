"""A quantized activation while a graph is being rewritten."""

from collections.abc import Sequence

import tensorflow as tf

from qat.grid import Grid
from qat.kernels.interface import Backend, Edge


class Value:
    """Has a backend's edge or float32 values on its grid, and makes other forms once, on demand."""

    def __init__(
        self, shape: tf.TensorShape, grid: Grid, floats: tf.Tensor = None, stretch: float = 1.0
    ) -> None:
        self.shape, self.grid, self._floats = shape, grid, floats
        self.stretch = stretch  # How far dropout has stretched the plan's grid.
        self.edges: dict[Backend, Edge] = {}
        self.unpadded: tuple[Value, tuple[int, ...]] | None = None  # Lets a convolution pad itself.

    @classmethod
    def of_edge(cls, shape: tf.TensorShape, backend: Backend, edge: Edge) -> "Value":
        value = cls(shape, edge.grid)
        value._keep(backend, edge)
        return value

    def _keep(self, backend: Backend, edge: Edge) -> None:
        if tf.is_tensor(edge.data):
            edge.data.set_shape(self.shape)
        self.edges[backend] = edge._replace(shape=self.shape)

    def edge(self, backend: Backend) -> Edge:
        if backend not in self.edges:
            with tf.name_scope("input"):
                self._keep(backend, backend.quantize(self.floats, self.grid).edge)
        return self.edges[backend]

    @property
    def floats(self) -> tf.Tensor:
        if self._floats is None:
            backend, edge = next(iter(self.edges.items()))
            self._floats = backend.dequantize(edge)
        return self._floats

    def after(self, controls: Sequence[tf.Operation]) -> "Value":
        """The same value, but whatever reads it makes `controls` run first."""
        if not controls:
            return self
        with tf.control_dependencies(controls):
            grid = Grid(tf.identity(self.grid.packed))
            floats = None if self.edges else tf.identity(self._floats)
        value = Value(self.shape, grid, floats, self.stretch)
        value.edges = {backend: edge._replace(grid=grid) for backend, edge in self.edges.items()}
        return value
