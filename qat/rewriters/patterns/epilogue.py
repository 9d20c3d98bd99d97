"""A layer with a kernel, and the bias, batch norm, scaling and clamp that fold into it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat.kernels.interface import BatchNorm, Bounds, Convolution, Layer
from qat.rewriters.dataflow import Dataflow, constant
from qat.rewriters.match import Match
from qat.rewriters.patterns import affine, layout
from qat.rewriters.patterns.activations import with_clamps
from qat.rewriters.patterns.affine import Step
from qat.rewriters.patterns.batch_norm import Normalization
from qat.rewriters.patterns.normalization import batch_norms
from qat.rewriters.patterns.operands import ADD, past_identities
from qat.rewriters.views import View, applied, sizes_of


@dataclass(frozen=True, eq=False)
class Linear:
    convolution: Convolution
    kernel: tf.Tensor  # None for a batch norm or scaling on its own: a 1x1 kernel of ones.
    channels: int
    convolved: tf.Tensor = None  # The value before the bias.
    to_convolved: View = ()  # From the layout of the device's op.
    kernel_view: View = ()  # To [height, width, inputs, outputs] or [inputs, outputs].
    bias: tf.Tensor | None = None
    normalization: Normalization | None = None
    steps: tuple[Step, ...] = ()  # What follows those two.
    output_shape: tf.Tensor = None  # Of a transposed convolution, in the graph's layout.

    def tensors(self) -> dict[str, tf.Tensor]:
        """The parameters that it has, by name."""
        found = {"kernel": self.kernel, "bias": self.bias}
        if norm := self.normalization:
            vectors = (norm.gamma, norm.beta, norm.mean.moving, norm.variance.moving)
            found.update(zip(BatchNorm._fields, vectors, strict=True))
        found.update({f"operand {index}": step.operand for index, step in enumerate(self.steps)})
        return {name: tensor for name, tensor in found.items() if tf.is_tensor(tensor)}

    def output_size(self, result: tf.Tensor) -> Any:
        """The height and width of a transposed convolution's channels-last `result`."""
        if not self.convolution.transposed:
            return ()
        if result.shape[1:3].is_fully_defined():
            return tuple(result.shape[1:3])
        return self.output_shape[2:] if self.to_convolved else self.output_shape[1:3]

    def _vector(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape.num_elements() != self.channels:
            return tf.fill([self.channels], tf.reshape(tensor, []))
        return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])

    def layer(self, values: dict[str, tf.Tensor]) -> Layer:
        """The fused op's arguments, given `tensors()` or their values."""
        kernel = values["kernel"] if "kernel" in values else tf.ones([1, 1, self.channels, 1])
        vectors = {name: self._vector(v) for name, v in values.items() if name != "kernel"}
        layer = Layer(self.convolution, applied(self.kernel_view, kernel), vectors.get("bias"))
        if not (self.normalization or self.steps):
            return layer
        # Steps alone are a batch norm with mean 0 and variance 1.
        neutral = dict(zip(BatchNorm._fields, (1.0, 0.0, 0.0, 1.0), strict=True))
        gamma, beta, mean, variance = (
            vectors[name] if name in vectors else tf.constant(value, shape=[self.channels])
            for name, value in neutral.items()
        )
        steps = [
            Step(action, vectors.get(f"operand {index}", operand))
            for index, (action, operand) in enumerate(self.steps)
        ]
        norm, (gamma, beta) = self.normalization, affine.folded(steps, gamma, beta)
        return replace(
            layer,
            batch_norm=BatchNorm(gamma, beta, mean, variance),
            epsilon=float(np.float32(norm.epsilon)) if norm else 0.0,
            unbiased_variance=bool(norm and norm.unbiased_variance),
        )


def _channel_axes(match: Match) -> tuple[int, ...] | None:
    """Where the last axis of the device's result lies in the match's output."""
    sizes = match.sizes if match.after else sizes_of(match.output)
    axes: tuple[int, ...] | None = (len(sizes) - 1,)
    for move in match.after:
        axes, sizes = axes and move.moved(axes, sizes), move.sizes(sizes)
    return axes


def _with_step(match: Match, axes: tuple[int, ...], flow: Dataflow) -> Match | None:
    linear: Linear = match.detail
    op = flow.sole_consumer(match.output, *affine.OP_TYPES)
    if not op or not (steps := affine.steps_of(op, match.output, axes, flow)):
        return None
    bare = linear.bias is None and not (linear.normalization or linear.steps)
    is_bias = op.type in ("BiasAdd", *ADD) and steps[0].operand.shape.rank
    if bare and is_bias and steps[0].operand.shape.num_elements() == linear.channels:
        return match.extended(op, detail=replace(linear, bias=steps[0].operand))
    roots, stages = affine.deviations(steps), [match.kind, *match.fused]
    if not (
        roots or {"batch_norm", "layer_norm"} & {*stages} or affine.in_network(op, steps, flow)
    ):
        return None
    # Keys count the stages, so they must be the same however training splits and spells the chain.
    if roots - affine.deviations(linear.steps):
        takes_off_mean = stages[-1] == "scale" and linear.steps[-1].action == "Sub"
        stages[len(stages) - takes_off_mean :] = ["batch_norm"]
    elif not roots:
        stages.append("scale")
    detail = replace(linear, steps=(*linear.steps, *steps))
    return replace(match.extended(op, detail=detail), kind=stages[0], fused=tuple(stages[1:]))


def _with_batch_norm(match: Match, axes: tuple[int, ...], flow: Dataflow) -> Match | None:
    x, linear = match.output, match.detail
    found = next(batch_norms(x, flow), None)
    sole = found and not flow.is_output(x) and set(flow.consumers(x)) <= set(found.ops)
    if not (sole and isinstance(found, Normalization) and axes == (found.axis,)):
        return None
    if linear.normalization or linear.steps:
        return None
    return match.extended(
        *found.ops, kind="batch_norm", detail=replace(linear, normalization=found)
    )


def _past_a_move(match: Match, flow: Dataflow) -> Match | None:
    op = flow.sole_consumer(match.output, *layout.MOVES)
    if not op or not (move := layout.move_of(op)):
        return None
    sizes = match.sizes if match.after else sizes_of(match.output)
    return match.extended(op, after=(*match.after, move), sizes=sizes)


def _with_rescaled_clamp(match: Match, flow: Dataflow) -> Match:
    """A hard sigmoid is a clamp and a division, which can be done before the clamp."""
    op = flow.sole_consumer(match.output, "Mul", "RealDiv")
    if not (op and np.isfinite(match.bounds).all() and flow.in_network(op)):
        return match
    steps = affine.steps_of(op, match.output, (), flow)
    value = constant(steps[0].operand) if steps else None
    if value is None or not value.item() > 0:
        return match
    factor = value.item() ** (1 if op.type == "Mul" else -1)
    detail = replace(match.detail, steps=(*match.detail.steps, Step("Mul", factor)))
    return match.extended(
        op, kind="scale", detail=detail, bounds=Bounds(*(b * factor for b in match.bounds))
    )


def with_epilogue(match: Match, flow: Dataflow) -> Match:
    """Looks past transposes and reshapes, and takes them in only if something behind them fuses."""
    ahead: Match | None = match
    while ahead and (axes := _channel_axes(ahead := past_identities(ahead, flow))):
        if fused := _with_batch_norm(ahead, axes, flow) or _with_step(ahead, axes, flow):
            match = ahead = fused
        elif (clamped := with_clamps(ahead, flow)) is not ahead:
            return _with_rescaled_clamp(clamped, flow)
        else:
            ahead = _past_a_move(ahead, flow)
    return match
