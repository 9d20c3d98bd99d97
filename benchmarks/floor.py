"""The least time that a quantized training step could take on this machine."""

import functools
import math
import timeit

import numpy as np

# For each activation: a code and a saved value are written, and then read by the next layer and the
# backward pass; a gradient is written and read.
BYTES_PER_ACTIVATION = (1 + 2) + (1 + 1 + 2) + (2 + 2)
BYTES_PER_WEIGHT = 4 * 7  # Read, its gradient written, and SGD with momentum.


@functools.cache
def peaks() -> tuple[float, float]:
    """Float32 operations and bytes per second, on all cores for the former."""
    matrix, block = np.ones([2048, 2048], np.float32), np.ones(2**26, np.float32)
    product = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))
    sweep = min(timeit.repeat(lambda: block.reshape(-1, 4096) @ block[:4096], number=1, repeat=5))
    return 2 * 2048**3 / product, block.nbytes / sweep


def work(model, batch: int) -> tuple[float, float]:
    """The operations and the bytes of a quantized model's step."""
    from qat.analysis.inspection import inspect
    from qat.rewriters.table import KINDS, Scale

    program = model.qat_program()
    rounding = (
        n.match
        for n in program.wrapped()[1].plan.nodes
        if KINDS[n.match.kind].scale is not Scale.SHARED
    )
    activations = batch * sum(math.prod(match.output.shape[1:]) for match in rounding)
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    operations = 3 * 2 * batch * inspect(program).operations
    return operations, activations * BYTES_PER_ACTIVATION + weights * BYTES_PER_WEIGHT


def seconds(operations: float, moved: float) -> float:
    return max(operations / peaks()[0], moved / peaks()[1])
