"""Runs the float file and the quantized one side by side in LiteRT."""

import statistics
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from qat.frontends.pieces import cut
from qat.frontends.program import Program
from qat.litert.running import Runner, real_values
from qat.litert.writer import Written
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.phase import observing_phase
from qat.rewriters.values import Value

_FEWEST_RUNS, _MOST_RUNS = 5, 200


def latencies(
    contents: Sequence[bytes], batch: Sequence[np.ndarray], threads: int, seconds: float = 3.0
) -> list[float]:
    """Median milliseconds. The files take turns, so that noise hits them alike."""
    runners = [Runner(content, threads) for content in contents]
    times: list[list[float]] = [[] for _ in runners]
    end = time.perf_counter() + seconds
    while len(times[0]) <= _FEWEST_RUNS or (
        time.perf_counter() < end and len(times[0]) < _MOST_RUNS
    ):
        for run, own in zip(runners, times, strict=True):
            start = time.perf_counter()
            run(batch)
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own[1:]) for own in times]


def tensor_errors(
    program: Program, written: Written, batches: Sequence[Sequence[np.ndarray]]
) -> dict[str, float]:
    """Each integer tensor of the file against the float model's, with all the errors before it."""
    wrapped, traced = program.wrapped()
    floats = {}

    def watch(tensor: tf.Tensor, value: Value) -> Value:
        if tensor.name in written.integers:
            floats[tensor.name] = value.floats
        return value

    with wrapped.graph.as_default():
        phase = observing_phase(traced.plan, tf.zeros([len(traced.plan.range_keys), 4]))
        Lowering(traced.plan, phase, backends_for(traced.plan, exact_floats=True), watch=watch)
    expect = cut(wrapped, wrapped.inputs[: len(batches[0])], floats)
    run, squares = (
        real_values(written.content, written.integers),
        {name: np.zeros(2) for name in floats},
    )
    for batch in batches:
        actual = run(batch)
        for name, values in expect(*map(tf.constant, batch)).items():
            squares[name] += [
                np.linalg.norm(x) ** 2 for x in (actual[name] - values.numpy(), values)
            ]
    return {name: float(np.sqrt(a / max(b, 1e-30))) for name, (a, b) in squares.items()}
