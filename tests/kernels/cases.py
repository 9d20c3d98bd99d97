"""Random layers, and a way to run them through either backend."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from qat.grid import Grid, activation_grids, switched
from qat.kernels.interface import RELU, RELU6, UNBOUNDED, BatchNorm, Convolution, Layer


def grid(low, high, bits=8, active=True):
    return Grid(switched(activation_grids([float(low)], [float(high)], [bits])[0], active))


@dataclass(frozen=True)
class Case:
    input_shape: tuple
    kernel_shape: tuple
    convolution: Convolution = Convolution()  # noqa: RUF009
    bias: bool = False
    batch_norm: str = "batch"  # Or "moving", or "none".
    bounds: tuple = RELU6
    weight_bits: int = 8
    activation_bits: int = 8
    per_channel: bool = True
    active: bool = True
    seed: int = 0
    output_size: tuple = ()

    def arrays(self):
        """Includes a zero, a negative and an almost zero gamma, and a channel of zero weights."""
        rng = np.random.default_rng(self.seed)
        depthwise = self.convolution.depthwise
        channels = self.kernel_shape[-1] * (self.kernel_shape[-2] if depthwise else 1)
        fan_in = np.prod(self.kernel_shape) / channels
        kernel = rng.normal(size=self.kernel_shape) / np.sqrt(fan_in)
        gamma = rng.uniform(0.5, 1.5, channels)
        if channels > 5:
            gamma[1:4] = 0, -0.8, 1e-9
            kernel.reshape(-1, channels)[:, 4] = 0
        arrays = {"x": rng.normal(0.3, 1, self.input_shape), "kernel": kernel}
        if self.bias:
            arrays["bias"] = rng.normal(size=channels)
        if self.batch_norm != "none":
            arrays |= {
                "gamma": gamma,
                "beta": rng.normal(0.3, 0.5, channels),
                "moving_mean": rng.normal(0, 0.3, channels),
                "moving_variance": rng.uniform(0.5, 2, channels),
            }
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def grids(self):
        low = -3.1 if self.bounds == UNBOUNDED else 0
        return grid(-2.3, 3.2, 8, self.active), grid(low, 2.9, self.activation_bits, self.active)

    def run(self, backend, arrays=None, tap=False, only=None, compiled=None):
        """The results of the forward pass, and the gradients for a fixed random cotangent."""
        arrays = arrays or self.arrays()

        @tf.function(autograph=False, jit_compile=compiled)
        def step(tensors):
            source, target = self.grids()
            norm = [tensors.get(name) for name in BatchNorm._fields]
            layer = Layer(
                self.convolution, tensors["kernel"], tensors.get("bias"), None, 1e-3, True
            )
            layer = replace(
                layer,
                batch_norm=None if self.batch_norm == "none" else BatchNorm(*norm),
                bounds=self.bounds,
                weight_bits=self.weight_bits,
                per_channel=self.per_channel,
                output_size=self.output_size,
            )
            x = backend.quantize(tensors["x"], source).edge
            out = backend.layer(x, layer, target, self.batch_norm == "batch", tap)
            y = backend.dequantize(out.rounded.edge)
            cotangent = tf.random.stateless_normal(tf.shape(y), [1, 2], mean=0.3)
            loss = tf.reduce_sum(y * cotangent) + (tf.reduce_sum(out.convolved**2) if tap else 0)
            names = [name for name in tensors if "moving" not in name and only in (name, None)]
            gradients = tf.gradients(
                loss, [tensors[n] for n in names], unconnected_gradients="zero"
            )
            results = {"y": y, "step": target.scale, "observed": out.rounded.observed}
            if self.batch_norm == "batch":
                results |= {"mean": out.mean, "variance": out.variance}
            return results | {"cotangent": cotangent}, dict(zip(names, gradients, strict=True))

        return tf.nest.map_structure(np.array, step(arrays))


@st.composite
def cases(draw):
    def pair(most):
        return draw(st.tuples(st.integers(1, most), st.integers(1, most)))

    kind = draw(
        st.sampled_from(["conv", "pointwise", "depthwise", "multiplier", "groups", "dense"])
    )
    channels = st.sampled_from([1, 3, 7, 8, 17, 24, 32, 65])
    inputs, outputs = draw(channels), draw(channels)
    convolution = Convolution()
    if kind == "dense":
        shape, kernel = (draw(st.sampled_from([8, 50, 333])), inputs), (inputs, outputs)
    elif kind == "pointwise":
        shape, kernel = (draw(st.integers(1, 5)), 37, 41, inputs), (1, 1, inputs, outputs)
    else:
        size, dilations = pair(5), draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (3, 1)]))
        paddings = draw(st.sampled_from([(0, 0, 0, 0), (0, 1, 0, 1), (3, 0, 2, 4)]))
        depthwise = kind in ("depthwise", "multiplier")
        convolution = Convolution(depthwise, pair(3), dilations, draw(st.booleans()), paddings)
        extent = [
            (k - 1) * d + 3 + more for k, d, more in zip(size, dilations, pair(12), strict=True)
        ]
        shape = (draw(st.integers(2, 4)), *extent, inputs * (2 if kind == "groups" else 1))
        last = {"conv": outputs, "depthwise": 1, "multiplier": 2, "groups": 2 * outputs}[kind]
        kernel = (*size, inputs, last)
    # Batch norm cancels a lone weight, whose gradient is then nothing but rounding error.
    lone = np.prod(kernel[: -2 if convolution.depthwise else -1]) == 1
    return Case(
        shape,
        kernel,
        convolution,
        bias=draw(st.booleans()),
        batch_norm=draw(st.sampled_from(["batch", "moving", "none"][int(lone) :])),
        bounds=draw(st.sampled_from([UNBOUNDED, RELU, RELU6])),
        weight_bits=draw(st.sampled_from([8, 8, 7, 4, 2])),
        activation_bits=draw(st.sampled_from([8, 8, 4, 2])),
        per_channel=draw(st.booleans()),
        active=draw(st.sampled_from([True, True, True, False])),
        seed=draw(st.integers(0, 1000)),
    )


def assert_within_a_step(actual, expected, step):
    """At least 99.9% identical, or all but one in a small tensor, and the rest one step off."""
    assert actual.shape == expected.shape
    off = np.rint(np.abs(actual - expected) / step)
    assert off.max(initial=0) <= 1
    assert np.count_nonzero(off) <= max(1, off.size // 1000)


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / max(np.linalg.norm(expected), 1e-30)
