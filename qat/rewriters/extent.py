"""Decides how far the integer part of a network reaches.

Layers with a kernel are always quantized. Another op joins them if it continues from one or, for
some kinds, if its output is on the way into one. Rounding elsewhere would lose precision and gain
nothing: a softmax may read a mask of huge numbers, and a batch norm features of any size.
"""

from collections.abc import Sequence

import tensorflow as tf

from qat.rewriters.dataflow import Dataflow, producers, reachable
from qat.rewriters.match import AFTER_THE_NETWORK, Match
from qat.rewriters.patterns.operands import split_operands
from qat.rewriters.table import KINDS, Joins, Scale

# Where a graph goes on into losses or postprocessing, only these follow the last kernels.
_TAIL = frozenset({"identity", "reshape", "concat", "add", "batch_norm"})
_POLES = {
    "Log": 0,
    "Sqrt": 0,
    "Rsqrt": 0,
    "Reciprocal": 0,
    "RealDiv": 1,
    "DivNoNan": 1,
}  # By input.
_STOPS = frozenset({"softmax", "sigmoid", "multiply"})
_KEEPS_SMALL = _STOPS | {
    "scale",
    "relu",
    "minimum",
    "maximum",
    "mean",
    "sum",
    "reshape",
    "identity",
}


def _kernel_ops(matches: Sequence[Match]) -> list[tf.Operation]:
    return [match.ops[-1] for match in matches if KINDS[match.kind].weighted]


def before_kernels(matches: Sequence[Match]) -> set[tf.Operation]:
    """The ops that some layer with a kernel depends on."""
    return set(reachable(_kernel_ops(matches), producers))


def after_kernels(matches: Sequence[Match], flow: Dataflow) -> set[tf.Operation]:
    """The ops that depend on the values of some layer with a kernel."""
    return set(reachable(_kernel_ops(matches), flow.readers))


def _rescales_images(match: Match) -> bool:
    """An image's channels are of like size, so it can be rounded before its preprocessing."""
    if match.kind not in ("scale", "batch_norm") or match.inputs[0].shape.rank != 4:
        return False
    return match.detail is None or match.detail.channels <= 4


def _wanted(candidates: Sequence[Match], augmented: set[tf.Operation]) -> set[str]:
    """The tensors that reach a kernel through ops that may round a float input."""
    wanted: set[str] = set()
    for match in reversed(candidates):
        kind = KINDS[match.kind]
        passes_on = kind.joins is Joins.ALWAYS or _rescales_images(match)
        if kind.scale is Scale.OWN and match.ops[-1] in augmented:
            passes_on = False  # Inference does not have it, and needs the range of what follows.
        if kind.weighted or (match.output.name in wanted and passes_on):
            wanted.update(tensor.name for tensor in match.inputs)
    return wanted


def _near_a_pole(candidates: Sequence[Match], flow: Dataflow) -> set[Match]:
    """Those on the way into a logarithm, root or divisor, where small must not become 0."""
    delicate = {op.inputs[_POLES[op.type]].name for op in flow.ops if op.type in _POLES}
    found = set()
    for match in reversed(candidates):
        if match.output.name in delicate and match.kind in _KEEPS_SMALL:
            found.add(match)
            delicate.update(tensor.name for tensor in match.inputs if match.kind not in _STOPS)
    return found


def _before_noise(tensor: tf.Tensor, flow: Dataflow) -> tf.Tensor:
    """Looks past random noise and masks, so that training quantizes whatever inference does."""
    start = source = tensor
    while tensor.op.type in ("Add", "AddV2", "Mul", "RealDiv"):
        operands = split_operands(tensor.op, flow.is_activation)
        if operands is None or flow.is_activation(operands[1]):
            break
        noisy = source is not start or flow.is_noise(operands[1])
        tensor = operands[0]
        source = tensor if noisy else source
    return source


def left_float(
    candidates: Sequence[Match], flow: Dataflow, inner: set[tf.Operation]
) -> dict[Match, str]:
    """The candidates that are better left float, with the reason. Kernels depend on `inner`."""
    reasons = dict.fromkeys(
        _near_a_pole(candidates, flow), "a logarithm, root or division needs its small values"
    )
    for match in candidates:
        if not KINDS[match.kind].weighted and any(map(flow.is_huge, (*match.inputs, match.output))):
            reasons[match] = "it holds a mask's huge values, which fit no grid"
    candidates = [match for match in candidates if match not in reasons]
    features = after_kernels(candidates, flow)
    noisy = (op for op in flow.ops if any(map(flow.is_noise, op.inputs)))
    wanted = _wanted(candidates, set(reachable(noisy, flow.readers)) - features)
    fixed: dict[str, object] = {}  # The fixed grid, or None, of each tensor that is quantized.

    def is_quantized(tensor: tf.Tensor) -> bool:
        return _before_noise(tensor, flow).name in fixed

    def may_be_rounded(tensor: tf.Tensor, match: Match) -> bool:
        if is_quantized(tensor) or tensor.name in wanted or flow.weight_behind(tensor) is not None:
            return True
        if match.kind == "multiply" and flow.is_input(tensor):
            return True
        return tensor.op in features and KINDS[match.kind].joins is not Joins.AFTER_ALL

    for match in candidates:
        kind, names = KINDS[match.kind], [tensor.name for tensor in match.inputs]
        roundable = all(may_be_rounded(tensor, match) for tensor in match.inputs)
        continues = roundable and any(map(is_quantized, match.inputs))
        leads_in = roundable and match.output.name in wanted and bool(wanted.intersection(names))
        grids = {fixed.get(_before_noise(tensor, flow).name) for tensor in match.inputs}
        in_tail = match.kind in _TAIL and all(name in fixed for name in names)
        if flow.open_ended and match.ops[-1] not in inner and not in_tail:
            reasons[match] = AFTER_THE_NETWORK
        elif not (continues or leads_in or kind.weighted):
            reasons[match] = "its input is float"
        elif kind.scale is Scale.SHARED and len(grids) > 1:
            reasons[match] = "its inputs cannot share a scale, as one of them has a fixed scale"
        else:
            shared = kind.scale is Scale.SHARED
            fixed[match.output.name] = grids.pop() if shared else kind.fixed_grid
    return reasons
