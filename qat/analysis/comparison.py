"""Runs the float file and the quantized one side by side in LiteRT."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from qat.errors import QatError
from qat.frontends.pieces import cut
from qat.frontends.program import Program
from qat.litert.running import Runner, real_values
from qat.litert.writer import Written
from qat.rewriters.lowering import Lowering, backends_for
from qat.rewriters.phase import observing_phase
from qat.rewriters.values import Value
from qat.tuning.data_files import DataFile

_FEWEST_RUNS, _MOST_RUNS = 5, 200


@dataclass(frozen=True)
class Quality:
    samples: int
    error: float  # Of the outputs: the norm of the difference, over the float norm.
    agreement: float | None  # How often the top class is the same, where there are classes.
    float_accuracy: float | None
    accuracy: float | None
    remark: str | None  # Why labels were not used.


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


def _classes(scores: np.ndarray) -> np.ndarray | None:
    """The top class at each position. One score per sample is a probability or a logit."""
    if scores.dtype.kind != "f":
        return scores
    return scores.argmax(-1) if scores.ndim > 1 and scores.shape[-1] > 1 else None


def _usable_labels(data: DataFile, scores: np.ndarray) -> tuple[np.ndarray | None, str | None]:
    labels, classes = data.labels, _classes(scores)
    if labels is None:
        return None, None
    if classes is None:
        return None, "The labels were not used: the first output has no classes."
    count = scores.shape[-1] if scores.dtype.kind == "f" else None
    if count and data.class_count not in (None, count):
        return None, (
            f"The labels were not used: there are {data.class_count} folders and {count} classes. "
            "Name each folder by its class's number."
        )
    if labels.shape[1:] == scores.shape[1:] and count:  # One-hot.
        labels = labels.argmax(-1)
    if labels[0].size != classes[0].size or (
        count and not 0 <= labels.min() <= labels.max() < count
    ):
        raise QatError(f"the labels do not fit the first output, of shape {scores.shape}")
    return labels.reshape(len(labels), -1), None


def quality(float_content: bytes, content: bytes, data: DataFile, threads: int) -> Quality:
    runners = [Runner(one, threads) for one in (float_content, content)]
    done, labels, remark, squares = 0, None, None, np.zeros(2)
    hits = np.zeros(3)  # Agreeing, float right, quantized right.
    for batch in tqdm(data, "comparing", leave=False, disable=None, unit="batch"):
        count = min(len(batch[0]), data.count - done)
        expected, actual = (run(batch) for run in runners)
        for theirs, ours in zip(expected, actual, strict=True):
            if theirs.dtype.kind == "f" and theirs.shape == ours.shape:
                squares += [np.sum(np.float64(ours - theirs) ** 2), np.sum(np.float64(theirs) ** 2)]
        if not done:
            labels, remark = _usable_labels(data, expected[0])
        classes = [_classes(outputs[0]) for outputs in (expected, actual)]
        has_classes = all(
            one is not None and one.shape[:1] == batch[0].shape[:1] for one in classes
        )
        if has_classes:
            theirs, ours = (np.reshape(one, (len(batch[0]), -1))[:count] for one in classes)  # type: ignore[arg-type]
            truth = theirs if labels is None else labels[done : done + count]
            hits += [
                count * np.mean(a == b) for a, b in ((ours, theirs), (theirs, truth), (ours, truth))
            ]
        done += count
    agreement, *accuracies = (hits / done).tolist()
    float_accuracy, accuracy = accuracies if has_classes and labels is not None else (None, None)
    error = float(np.sqrt(squares[0] / max(squares[1], 1e-30)))
    return Quality(
        done, error, agreement if has_classes else None, float_accuracy, accuracy, remark
    )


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
