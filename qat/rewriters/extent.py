"""Decides how far the integer part of a network reaches.

Layers with a kernel are always quantized. Another op joins them if its output is on the way into
one, or if it continues from one. Rounding elsewhere would lose precision and gain nothing.
"""

from collections.abc import Sequence

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, producers, reachable
from qat.rewriters.match import Match
from qat.rewriters.patterns.operands import split_operands
from qat.rewriters.table import KINDS, Scale

# Where a graph goes on into losses or postprocessing, only these follow the last kernels.
_TAIL = frozenset({"identity", "reshape", "concat", "add", "batch_norm"})


def _kernel_ops(matches: Sequence[Match]) -> list[tf.Operation]:
    return [match.ops[-1] for match in matches if KINDS[match.kind].weighted]


def before_kernels(matches: Sequence[Match]) -> set[tf.Operation]:
    """The ops that some layer with a kernel depends on."""
    return set(reachable(_kernel_ops(matches), producers))


def after_kernels(matches: Sequence[Match], flow: Dataflow) -> set[tf.Operation]:
    """The ops that depend on the values of some layer with a kernel."""
    return set(reachable(_kernel_ops(matches), flow.readers))


def _wanted(candidates: Sequence[Match]) -> set[str]:
    """The tensors that reach a kernel through quantizable ops alone."""
    wanted: set[str] = set()
    for match in reversed(candidates):
        kind = KINDS[match.kind]
        # A softmax may read a mask of huge numbers, and a batch norm features of any size.
        risky = kind.scale is Scale.FIXED or match.kind == "batch_norm"
        if kind.weighted or (match.output.name in wanted and not risky):
            wanted.update(tensor.name for tensor in match.inputs)
    return wanted


def _before_noise(tensor: tf.Tensor, flow: Dataflow) -> tf.Tensor:
    """Looks past random noise and masks, so that training quantizes whatever inference does."""
    start = source = tensor
    while tensor.op.type in ("Add", "AddV2", "Mul", "RealDiv"):
        operands = split_operands(tensor.op, flow.is_activation)
        if operands is None or flow.is_activation(operands[1]):
            break
        noisy = source is not start or not flow.is_parameter(operands[1])
        tensor = operands[0]
        source = tensor if noisy else source
    return source


def left_float(candidates: Sequence[Match], flow: Dataflow, open_ended: bool) -> dict[Match, str]:
    """The candidates that are better left float, with the reason."""
    wanted, features = _wanted(candidates), after_kernels(candidates, flow)
    inner = before_kernels(candidates)
    fixed: dict[str, object] = {}  # The fixed grid, or None, of each tensor that is quantized.
    reasons = {}
    for match in candidates:
        kind, names = KINDS[match.kind], [tensor.name for tensor in match.inputs]
        continues = any(_before_noise(t, flow).name in fixed for t in match.inputs) and all(
            tensor.name in wanted or tensor.op in features for tensor in match.inputs
        )
        grids = {fixed.get(name) for name in names}
        if (
            open_ended
            and match.ops[-1] not in inner
            and not (match.kind in _TAIL and all(name in fixed for name in names))
        ):
            reasons[match] = "it comes after the network"
        elif not (continues or all(name in wanted for name in names)):
            reasons[match] = "its input is float"
        elif not (continues or kind.weighted or match.output.name in wanted):
            reasons[match] = "its input and its consumers are float"
        elif kind.scale is Scale.SHARED and len(grids) > 1:
            reasons[match] = "its inputs cannot share a scale, as one of them has a fixed scale"
        else:
            fixed[match.output.name] = (
                grids.pop() if kind.scale is Scale.SHARED else kind.fixed_grid
            )
    return reasons
