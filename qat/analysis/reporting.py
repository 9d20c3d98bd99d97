"""Float against quantized: speed, size and accuracy, and the layers to blame."""

import itertools
import json
import os
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qat.analysis import comparison, mixed_precision, page, quality, sensitivity
from qat.analysis.inspection import Inspection, inspect
from qat.analysis.quality import Quality
from qat.config import Rule
from qat.errors import QatError
from qat.files import write_atomically
from qat.frontends.program import Program
from qat.litert.export import exported, in_float
from qat.rewriters.plan import SKIPPED, Plan, as_table
from qat.tuning.data_files import DataFile

FORMATS = {".txt": "text", ".json": "json", ".html": "html", ".htm": "html"}
_EXAMINED_SAMPLES = 16  # For each layer's error and sensitivity.
_SMALL_DROP, _HIGH_AGREEMENT, _SMALL_ERROR, _LARGE_ERROR = 0.01, 0.97, 0.05, 0.2
_GOOD_GAIN, _WORTH_MIXING = 1.3, 0.8


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    inspection: Inspection
    threads: int
    timed_shapes: list[tuple[int, ...]]
    float_milliseconds: float
    milliseconds: float
    float_bytes: int
    bytes: int
    quality: Quality
    # For each of the inspection's layers that is quantized:
    errors: list[float | None]  # Of its output, relative to the float one, with all before it.
    sensitivities: list[float | None]  # Its own share in the outputs' squared error.
    rules: list[Rule]  # Mixed weight widths in the same size, where those would do much better.

    def figures(self) -> list[tuple[str, str, str, str]]:
        """What is measured, the float and the quantized value, and the change."""
        quality, times = self.quality, (self.float_milliseconds, self.milliseconds)
        gain = times[0] / times[1]
        change = f"{gain:.2f}x faster" if gain >= 1 else f"{1 / gain:.2f}x slower"
        sizes = [f"{size / 1e6:,.3f} MB" for size in (self.float_bytes, self.bytes)]
        rows = [
            ("Latency", f"{times[0]:,.3f} ms", f"{times[1]:,.3f} ms", change),
            ("Size", sizes[0], sizes[1], f"{self.bytes / self.float_bytes:.2f}x the size"),
        ]
        if quality.accuracy is not None and quality.float_accuracy is not None:
            points = f"{100 * (quality.accuracy - quality.float_accuracy):+.2f} points"
            rows.append(
                ("Accuracy", f"{quality.float_accuracy:.2%}", f"{quality.accuracy:.2%}", points)
            )
        if quality.agreement is not None:
            rows.append(("Same top class", "", f"{quality.agreement:.2%}", ""))
        return [
            *rows,
            *(
                (f"Error of {name}", "", f"{error:.2%}" if error < 1 else "over 100%", "")
                for name, error in quality.errors.items()
            ),
        ]

    def method(self) -> str:
        return (
            f"Latency is LiteRT's on this machine, for {', '.join(map(str, self.timed_shapes))}, "
            f"with {self.threads} thread"
            f"{'s' * (self.threads > 1)}. Outputs are compared on {self.quality.samples} samples. "
            f"{self.quality.remark or ''}"
        ).strip()

    def most_sensitive(self, count: int) -> list[tuple[str, float]]:
        shares: dict[str, float] = defaultdict(float)
        for layer, share in zip(self.inspection.layers, self.sensitivities, strict=True):
            shares[layer.path] += share or 0
        return sorted(filter(lambda pair: pair[1], shares.items()), key=lambda pair: -pair[1])[
            :count
        ]

    def _is_accurate(self) -> bool:
        """Classes speak only for the first output, and only if its error is not plainly large."""
        quality = self.quality
        first, *others = [*quality.errors.values()] or [0.0]
        holds = first <= _SMALL_ERROR and bool(quality.errors)
        if quality.accuracy is not None and quality.float_accuracy is not None:
            holds = quality.float_accuracy - quality.accuracy <= _SMALL_DROP + 1e-9
        elif quality.agreement is not None:
            holds = quality.agreement >= _HIGH_AGREEMENT and first <= _LARGE_ERROR
        return holds and max(others, default=0) <= _SMALL_ERROR

    def advice(self) -> list[str]:
        steps, worst = [], self.most_sensitive(3)
        if not self._is_accurate():
            skip = shlex.quote(f"^({'|'.join(re.escape(path) for path, _ in worst)})$")
            steps += [
                "Check that the data is preprocessed as in training: the ranges come from it.",
                f"{', '.join(path for path, _ in worst)} cause {sum(s for _, s in worst):.0%} of "
                f"the error. To keep them float, at some cost in speed, add --skip {skip}",
                "To keep everything integer, fine-tune for an epoch after qat.quantize_model.",
            ]
        if self.rules:
            widths = Counter(rule.weight_bits for rule in self.rules if rule.weight_bits)
            counts = ", ".join(
                f"{count} layers at {bits}" for bits, count in sorted(widths.items())
            )
            steps.append(
                f"Mixed weight widths would lose less in as many bits: {counts}. Write them with "
                "--save_config FILE.json, and use that as --config."
            )
        notes = [layer.note for layer in self.inspection.layers]
        inside = [
            island
            for island in self.inspection.islands
            if island.place == "inside" and any(notes[index] != SKIPPED for index in island.layers)
        ]
        if inside:
            costliest = self.inspection.describe(max(inside, key=lambda island: island.converted))
            steps.append(
                "Replace the ops of the float islands with ones that `qat ops` lists. "
                f"The costliest is {costliest}."
            )
        if any(note.startswith("w4 ") for note in notes):
            steps.append(
                "4-bit weights are packed, which LiteRT runs slowly. --no-packed is faster, and "
                "larger."
            )
        elif self.float_milliseconds < _GOOD_GAIN * self.milliseconds:
            steps.append(
                "Time it on the target device: this CPU gains little from integers on this model."
            )
        if self._is_accurate():
            steps.insert(
                0, "The accuracy holds. Write the file with `qat quantize` and the same flags."
            )
        return steps

    def to_dict(self) -> dict[str, Any]:
        result = asdict(self)
        measured = zip(result.pop("errors"), result.pop("sensitivities"), strict=True)
        for layer, (error, share) in zip(result["inspection"]["layers"], measured, strict=True):
            layer.update(error=error, sensitivity=share)
        return result | {"advice": self.advice()}

    def __str__(self) -> str:
        lines = [("layer", "op", "arithmetic", "error", "sensitivity", "quantization")]
        for one, *shares in zip(
            self.inspection.layers, self.errors, self.sensitivities, strict=True
        ):
            cells = ["" if share is None else f"{share:.1%}" for share in shares]
            note = one.note if one.quantized else f"float: {one.note}"
            lines.append((one.path, one.op, f"{one.share:.1%}", cells[0], cells[1], note))
        figures = as_table([("", "float", "quantized", ""), *self.figures()])
        advice = [f"{number}. {step}" for number, step in enumerate(self.advice(), 1)]
        parts = [[as_table(lines)], self.inspection.summary(), [figures, self.method()]]
        return "\n\n".join("\n".join(part) for part in (*parts, ["What to do next", *advice]))

    __repr__ = __str__

    def formatted(self, form: str) -> str:
        if form == "html":
            return page.render(self)
        return json.dumps(self.to_dict(), indent=1) if form == "json" else str(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As text, JSON or one self-contained HTML page, by the name's ending."""
        write_atomically(path, f"{self.formatted(format_of(path))}\n".encode(errors="replace"))


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise QatError(f"cannot tell the format of {path}; end it in .txt, .json or .html")
    return FORMATS[suffix]


def _by_row(
    plan: Plan, errors: dict[str, float], found: sensitivity.Sensitivity
) -> tuple[list, list]:
    row_of = {ops[-1]: index for index, ops in enumerate(plan.row_ops)}
    parts: dict[int, float] = defaultdict(float)
    unclaimed = dict(found.activations)
    entering = {entrance.tensor.name for entrance in plan.entrances}
    for node in (node for node in plan.nodes if node.match.ops[-1] in row_of):
        own = [node.match.output.name, *entering.intersection(t.name for t in node.match.inputs)]
        weights = found.weights.get(node.key, {}).get(node.options.weight_bits, 0)
        parts[row_of[node.match.ops[-1]]] += weights + sum(unclaimed.pop(name, 0) for name in own)
    outputs = {row_of.get(layer.match.ops[-1]): layer.match.output.name for layer in plan.layers}
    total, rows = max(sum(parts.values()), 1e-30), range(len(plan.rows))
    return (
        [errors.get(outputs.get(row, "")) for row in rows],
        [parts[row] / total if row in parts else None for row in rows],
    )


def _better_rules(plan: Plan, found: sensitivity.Sensitivity) -> list[Rule]:
    if not found.weights:
        return []
    rules = mixed_precision.choose(plan, found, mixed_precision.average_bits(plan, found))
    before, after = (mixed_precision.predicted_error(plan, found, one) for one in (None, rules))
    return rules if after < _WORTH_MIXING * before else []


def report(program: Program, data: DataFile, name: str, threads: int) -> Report:
    """For a program that has its ranges."""
    trace = program.trace  # The float file cannot have an op that only LiteRT knows.
    program = replace(program, trace=lambda inputs: trace(inputs)._replace(ending=None))
    samples = (
        program.smallest([x[start:] for x in batch])
        for batch in data
        for start in range(0, len(batch[0]), program.flat_specs[0].shape[0] or 1)
    )
    few = list(itertools.islice(samples, _EXAMINED_SAMPLES))
    traced, shapes = program.wrapped()[1], list(map(np.shape, few[0]))
    written, float_content = exported(program, sample=few[0]).written, in_float(program)
    files = float_content, written.content
    times = comparison.latencies(files, few[0], threads)
    found = sensitivity.measure(program, few)
    errors, shares = _by_row(traced.plan, comparison.tensor_errors(program, written, few), found)
    return Report(
        name,
        inspect(program, shapes),
        threads,
        shapes,
        *(times[0], times[1], len(files[0]), len(files[1])),
        quality.measure(*files, list(traced.outputs), data, os.cpu_count() or 1),
        errors,
        shares,
        _better_rules(traced.plan, found),
    )
