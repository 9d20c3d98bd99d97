"""Compares the float file's outputs with the quantized one's, on all of the data."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from qat.litert.running import Runner
from qat.tuning.data_files import DataFile

_CHANCE_MARGIN = 1.25  # Times the share of the commonest label.


@dataclass(frozen=True)
class Quality:
    samples: int
    # For each float output: the norm of the difference, over that of the float output's deviation
    # from its mean over the samples.
    errors: dict[str, float]
    agreement: float | None  # How often the first output has the same top class, if it has classes.
    float_accuracy: float | None
    accuracy: float | None
    remark: str | None  # Why labels were not used.


class _Error:
    """A constant offset says nothing about a sample, so it does not count as signal."""

    def __init__(self) -> None:
        self._count, self._difference, self._squares, self._sums = 0, 0.0, 0.0, np.zeros(1)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        rows = np.asarray(expected, np.float64).reshape(-1, *expected.shape[-1:] or [1])
        self._count += len(rows)
        self._difference += np.sum((actual.reshape(rows.shape) - rows) ** 2)
        self._squares += np.sum(rows**2)
        self._sums = (self._sums if self._sums.size in (1, rows.shape[1]) else 0) + rows.sum(0)

    def value(self) -> float:
        spread = self._squares - np.sum(self._sums**2) / self._count * (self._count > 1)
        return float(np.sqrt(self._difference / max(spread, 1e-9 * self._squares, 1e-30)))


def _classes(scores: np.ndarray, threshold: float | None) -> np.ndarray | None:
    if scores.dtype.kind != "f":
        return scores.ravel()
    if scores.ndim > 1 and scores.shape[-1] > 1:
        return scores.argmax(-1).ravel()
    return None if threshold is None else (scores > threshold).ravel()


def _labels(data: DataFile, scores: np.ndarray) -> np.ndarray | str:
    """Class numbers as [samples, positions], or why there are none. `scores` is for one sample."""
    labels, width = np.asarray(data.labels), scores.shape[-1] if scores.ndim > 1 else 1
    count = max(width, 2) if scores.dtype.kind == "f" else None
    if count and data.class_count not in (None, count):
        return (
            f"there are {data.class_count} folders and {count} classes. Name each by its class's "
            "number"
        )
    if width > 1 and count and labels.shape[1:] == scores.shape[1:]:
        if labels.min() < 0 or not np.allclose(labels.sum(-1), 1):
            return "they are not one-hot"
        labels = labels.argmax(-1)
    positions = scores.size // (width if count else 1)
    if (
        labels[0].size != positions
        or not np.isin(labels, np.arange(count or labels.max() + 1)).all()
    ):
        return f"they are no class numbers from 0 for an output of shape {scores.shape}"
    return labels.reshape(len(labels), -1).astype(int)


def measure(
    float_content: bytes, content: bytes, names: list[str], data: DataFile, threads: int
) -> Quality:
    """One sample at a time, since many files take no more."""
    runners = [Runner(one, threads) for one in (float_content, content)]
    size = int(runners[1].inputs[0]["shape"][0])
    errors: dict[str, _Error] = {}
    labels, remark, threshold, done = None, data.remark, None, 0
    hits, judged = np.zeros(3), 0  # Agreeing, float right, quantized right.
    for batch in tqdm(data, "comparing", leave=False, disable=None, unit="batch"):
        for start in range(0, min(len(batch[0]), data.count - done), size):
            expected, actual = (run([x[start : start + size] for x in batch]) for run in runners)
            for name, before, after in zip(names, expected, actual, strict=True):
                if before.dtype.kind == "f" and before.shape == after.shape and before.size:
                    errors.setdefault(name, _Error()).add(after, before)
            count, by_sample = min(size, data.count - done), expected[0].shape[:1] == (size,)
            if not done and data.labels is not None:
                found = (
                    _labels(data, expected[0][:1])
                    if by_sample
                    else "the first output has no classes"
                )
                labels = None if isinstance(found, str) else found
                remark = None if labels is not None else f"The labels were not used: {found}."
            if (
                labels is not None and threshold != 0
            ):  # One score is a probability, unless it leaves 0 to 1.
                threshold = 0.5 if 0 <= expected[0].min() <= expected[0].max() <= 1 else 0
            theirs, ours = (
                _classes(x[0][:count], threshold) if by_sample else None for x in (expected, actual)
            )
            if theirs is not None and ours is not None and theirs.shape == ours.shape:
                truth = theirs if labels is None else labels[done : done + count].ravel()
                hits += [
                    count * np.mean(a == b)
                    for a, b in ((ours, theirs), (theirs, truth), (ours, truth))
                ]
                judged += count
            done += count
    agreement, float_accuracy, accuracy = (hits / judged).tolist() if judged else [None] * 3
    if labels is not None and float_accuracy is not None:
        commonest = Counter(labels.ravel().tolist()).most_common(1)[0][1] / labels.size
        if float_accuracy < min(_CHANCE_MARGIN * commonest, (1 + commonest) / 2):
            labels, remark = (
                None,
                (
                    "The labels were not used: the float model is right on only "
                    f"{float_accuracy:.0%}, about chance. Check them, the order of the classes "
                    "and the preprocessing."
                ),
            )
    accuracies = (None, None) if labels is None else (float_accuracy, accuracy)
    return Quality(
        done, {name: one.value() for name, one in errors.items()}, agreement, *accuracies, remark
    )
