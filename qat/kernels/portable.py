"""The quantized ops in stock TensorFlow, with hand-written gradients that keep compact tensors.

An edge's data is a tensor of codes less their zero point. Unlike the native ops, these also take a
mix of active and inactive grids.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from qat import tf_private
from qat.grid import Grid
from qat.kernels import arithmetic
from qat.kernels.arithmetic import LayerSettings, Result, Rounding
from qat.kernels.gradients import with_gradient
from qat.kernels.interface import (
    UNBOUNDED,
    Bounds,
    Convolution,
    Edge,
    Formula,
    Layer,
    LayerOutput,
    Rounded,
    Window,
    common_grid,
)
from qat.kernels.staging import Imported, staged
from qat.kernels.stock_convolution import convolve, convolve_gradients, pad


class Xla(enum.Enum):
    """What XLA compiles."""

    NOTHING = enum.auto()
    ELEMENTWISE = enum.auto()  # On a CPU, TensorFlow's own convolutions are faster than XLA's.
    EACH_OP = enum.auto()
    CALLER = enum.auto()  # The function that is being traced, as a whole.


@dataclass(frozen=True)
class Portable:
    xla: Xla = Xla.NOTHING
    gradient_dtype: tf.DType = tf.float32
    # Edges in bfloat16, which holds 8-bit codes exactly, but not the floats of an inactive grid.
    narrow: bool = False
    imported: Imported | None = None  # For a TF1 eval graph, which needs no gradient.

    @property
    def _convolves_in_xla(self) -> bool:
        return self.xla in (Xla.EACH_OP, Xla.CALLER)

    def _rounding(self, bounds: Bounds, target: Grid) -> Rounding:
        return Rounding(
            bounds,
            tf.bfloat16 if self.narrow and self._convolves_in_xla else tf.float32,
            target.learns,
        )

    def _run(self, function: Callable[..., Any], settings: Any, *tensors: Any) -> Any:
        if self.imported:
            return self.imported(function, settings, *tensors)
        compiled = self.xla in (Xla.ELEMENTWISE, Xla.EACH_OP)
        return staged(function, settings, *tensors, compiled=compiled)

    def _run_layer(self, function: Callable[..., Any], plan: "_LayerPlan", *tensors: Any) -> Any:
        if self.xla is not Xla.EACH_OP:
            return function(plan, *tensors)
        inside = plan._replace(backend=Portable(Xla.CALLER, self.gradient_dtype, self.narrow))
        return staged(function, inside, *tensors, compiled=True, any_size=False)

    def _kept(self, result: Result) -> Result:
        """Without the barrier, XLA may keep the float32 values instead, and derive these later."""
        if self.xla is not Xla.CALLER or self.gradient_dtype == tf.float32 or result.saved is None:
            return result
        data, saved = tf_private.optimization_barrier(result.data, result.saved)
        return result._replace(data=data, saved=saved)

    def _differentiable(
        self, outputs: list[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Any
    ) -> Any:
        return outputs if self.imported else with_gradient(outputs, inputs, backward)

    def _rounded(self, result: Result, data: tf.Tensor, target: Grid) -> Rounded:
        if target.learns:

            def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
                arguments = gradient, result.errors, target.packed
                return [gradient, self._run(arithmetic.range_gradient, None, *arguments)]

            (data,) = with_gradient([data], [data, target.packed], backward)
        grid, observed = map(tf.stop_gradient, (result.grid, result.observed))
        return Rounded(Edge(tf.identity(data, "codes"), Grid(grid)), observed)

    def _linear(
        self, result: Result, inputs: Sequence[tf.Tensor], scales: Sequence[Any], target: Grid
    ) -> Rounded:
        result = self._kept(result)

        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            arguments = gradient, result.saved, list(scales), target.packed
            return _shaped(self._run(arithmetic.passed, inputs[0].dtype, *arguments), inputs)

        result.data.set_shape(inputs[0].shape)
        (data,) = self._differentiable([result.data], inputs, backward)
        return self._rounded(result, data, target)

    def quantize(self, values: tf.Tensor, target: Grid, bounds: Bounds = UNBOUNDED) -> Rounded:
        result = self._run(
            arithmetic.quantized, self._rounding(bounds, target), values, target.packed
        )
        return self._linear(result, [values], [1.0], target)

    def dequantize(self, x: Edge) -> tf.Tensor:
        return tf.cast(x.data, tf.float32) * x.grid.scale

    def add(self, a: Edge, b: Edge, target: Grid, bounds: Bounds) -> Rounded:
        data, grids = [a.data, b.data], [a.grid.packed, b.grid.packed]
        result = self._run(
            arithmetic.added, self._rounding(bounds, target), data, grids, target.packed
        )
        return self._linear(result, data, [a.grid.scale, b.grid.scale], target)

    def apply(
        self, formula: Formula, inputs: Sequence[Edge], target: Grid, bounds: Bounds = UNBOUNDED
    ) -> Rounded:
        how, data = (formula, self._rounding(bounds, target)), [x.data for x in inputs]
        arguments = data, [x.grid.packed for x in inputs], target.packed

        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            return _shaped(self._run(arithmetic.applied_gradient, how, gradient, *arguments), data)

        result = self._run(arithmetic.applied, how, *arguments)
        return self._rounded(result, self._differentiable([result.data], data, backward)[0], target)

    def move(self, inputs: Sequence[Edge], forward: Any, backward: Any) -> Edge:
        return Edge(forward(*(x.data for x in inputs)), common_grid(inputs))

    def max_pool(self, x: Edge, window: Window) -> Edge:
        padding = "SAME" if window.same_padding else "VALID"
        padded = pad(x.data, *window.paddings) if any(window.paddings) else x.data
        return Edge(tf.nn.max_pool2d(padded, window.size, window.strides, padding), x.grid)

    def layer(
        self,
        x: Edge,
        layer: Layer,
        target: Grid,
        batch_statistics: tf.Tensor | bool,
        expose_convolved: bool = False,
    ) -> LayerOutput:
        """Convolves once, with the codes of the unfolded kernel, and folds in the epilogue."""
        settings = LayerSettings(
            self._rounding(layer.bounds, target),
            self.gradient_dtype,
            layer.epsilon,
            layer.unbiased_variance,
            layer.weight_bits,
            layer.per_channel,
        )
        plan = _LayerPlan(self, settings, layer.convolution, expose_convolved)
        size = tf.convert_to_tensor(layer.output_size) if layer.convolution.transposed else None
        shared = (
            size,
            None if batch_statistics is False else batch_statistics,
            x.grid.packed,
            target.packed,
        )
        parameters = layer.kernel, layer.bias, layer.batch_norm
        output, kept = self._run_layer(_layer, plan, x.data, *parameters, *shared)
        result, convolved = output.result, kept.pop("convolved")
        kept.setdefault("x", x.data)
        gamma, beta = layer.batch_norm[:2] if layer.batch_norm else (None, None)
        sources = [x.data, layer.kernel, layer.bias, gamma, beta]
        present = [source for source in sources if source is not None]

        def backward(gradient: tf.Tensor, direct: tf.Tensor | None = None) -> list[tf.Tensor]:
            found = self._run_layer(_layer_gradient, plan, gradient, direct, kept, *shared)
            pairs = zip(found, sources, strict=True)
            return _shaped([one for one, source in pairs if source is not None], present)

        outputs = [result.data, convolved][: 1 + expose_convolved]
        data, convolved = [*self._differentiable(outputs, present, backward), None][:2]
        return LayerOutput(
            self._rounded(result, data, target), output.mean, output.variance, convolved
        )


class _LayerPlan(NamedTuple):
    backend: Portable
    settings: LayerSettings
    geometry: Convolution
    expose_convolved: bool


def _shaped(gradients: Sequence[tf.Tensor], sources: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    for gradient, source in zip(gradients, sources, strict=True):
        gradient.set_shape(source.shape)
    return list(gradients)


def _layer(plan: _LayerPlan, x: Any, kernel: Any, bias: Any, norm: Any, *shared: Any) -> Any:
    """The forward pass, and what it keeps for the backward pass."""
    (size, from_batch, source, target), run = shared, plan.backend._run
    by_channel = Layer(plan.geometry, kernel).kernel_by_channel()
    terms = run(arithmetic.weights, plan.settings, by_channel, bias, norm, source, target)
    codes = tf.reshape(terms.codes, kernel.shape)
    accumulator = convolve(x, codes, plan.geometry, size)
    output = run(
        arithmetic.finished,
        plan.settings,
        *(accumulator, terms._replace(codes=None), bias, norm, from_batch, source, target),
    )
    result = plan.backend._kept(output.result)
    result.data.set_shape(accumulator.shape)
    kept = {"codes": codes, "saved": result.saved, "gain": output.gain, "step": terms.step}
    kept["convolved"] = (
        accumulator * (Grid(source).scale * terms.step) if plan.expose_convolved else None
    )
    if plan.backend._convolves_in_xla and x.dtype != plan.backend.gradient_dtype:
        narrowed = (tf.cast(one, plan.backend.gradient_dtype) for one in (x, codes))
        kept["x"], kept["codes"] = tf_private.optimization_barrier(*narrowed)
    return output._replace(result=result._replace(saved=None), gain=None), kept


def _layer_gradient(plan: _LayerPlan, gradient: Any, direct: Any, kept: Any, *shared: Any) -> Any:
    """Of the input, the kernel, the bias, gamma and beta."""
    size, from_batch, source, target = shared
    x, codes, step = kept["x"], kept["codes"], kept["step"]
    found = plan.backend._run(
        arithmetic.finished_gradient,
        x.dtype,
        *(
            gradient,
            direct,
            kept["saved"],
            kept["gain"],
            Grid(source).scale * step,
            from_batch,
            target,
        ),
    )
    found.accumulator.set_shape(gradient.shape)
    by_x, by_codes = convolve_gradients(x, codes, plan.geometry, size, found.accumulator)
    by_channel = Layer(plan.geometry, tf.cast(by_codes, tf.float32)).kernel_by_channel()
    by_kernel = tf.reshape(by_channel / step, codes.shape)
    return tf.cast(by_x, gradient.dtype), by_kernel, found.bias, found.gamma, found.beta
