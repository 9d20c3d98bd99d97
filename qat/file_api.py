"""The public functions on model files, which are also the `qat` command's."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qat.analysis import inspection, reporting, supported
from qat.analysis.inspection import Inspection
from qat.analysis.reporting import Report
from qat.config import Config, config_from
from qat.errors import QatError
from qat.files import require_writable
from qat.frontends.graph.model_graph import Ends
from qat.frontends.keras import files as keras_files
from qat.frontends.model_files import open_model
from qat.frontends.program import Program
from qat.litert import export as litert
from qat.litert.float_part import obstacle
from qat.preprocessing import SAMPLES, Preprocessing
from qat.tuning.calibration import calibrate
from qat.tuning.data_files import DataFile

Source = str | os.PathLike[str]


def _open(
    model: Any,
    config: Config | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    input_shapes: Sequence[Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
    **options: Any,
) -> Program:
    if input_shapes and not isinstance(input_shapes[0], Sequence):
        input_shapes = [input_shapes]
    names = [[one] if isinstance(one, str) else one or () for one in (inputs, outputs)]
    ends = Ends(names[0], names[1], input_shapes or (), constants or {})
    opener = open_model if isinstance(model, str | os.PathLike) else keras_files.program
    config = config_from(config, options)
    if config.delay:
        raise QatError("delay counts training steps, and there are none here; leave it out")
    return opener(model, ends, config)


def _calibrated(
    model: Any,
    data: Source | None,
    preprocessing: Preprocessing | None,
    samples: int,
    settings: dict,
) -> tuple[Program, Any]:
    """A model that was trained quantized keeps its ranges."""
    program = _open(model, **settings)
    if problem := obstacle(program.wrapped()[1]):
        raise QatError(problem)
    how = preprocessing or Preprocessing()
    batches = None if data is None else DataFile(data, program.flat_specs, how, samples)
    if not program.ranges.any_observed():
        if batches is None:
            raise QatError("a float model needs data to calibrate on; give it with --data")
        calibrate(program, map(program.packed, batches), len(batches))
    return program, batches


def ops() -> str:
    """The supported ops, as a table."""
    return supported.as_text()


def inspect(model: Any, config: Config | None = None, **settings: Any) -> Inspection:
    """The plan for a model file or a Keras model, with each layer's and each float island's cost.

    Args:
        settings: Any option, and `inputs`, `outputs`, `input_shapes` and `constants`.
    """
    return inspection.inspect(_open(model, config, **settings))


def quantize(
    model: Any,
    data: Source | None,
    path: Source,
    config: Config | None = None,
    *,
    preprocessing: Preprocessing | None = None,
    samples: int = SAMPLES,
    integer_io: bool = False,
    packed: bool | None = None,
    **settings: Any,
) -> None:
    """Calibrates a model on a folder of images, a .npy or a .npz file, and exports it to `path`.

    Args:
        samples: Read at most this many, evenly spread.
        settings: As for `inspect`.
    """
    require_writable(path, model, data)
    program, batches = _calibrated(
        model, data, preprocessing, samples, settings | {"config": config}
    )
    sample = None if batches is None else program.smallest(next(iter(batches)))
    litert.export(program, path, integer_io=integer_io, packed=packed, sample=sample)


def report(
    model: Any,
    data: Source,
    config: Config | None = None,
    *,
    preprocessing: Preprocessing | None = None,
    samples: int = SAMPLES,
    threads: int = 1,
    **settings: Any,
) -> Report:
    """Measures what `quantize` would gain and lose. Print the result, or `save` it.

    Args:
        threads: For the latency.
    """
    if data is None or not isinstance(threads, int) or threads < 1:
        raise QatError("a report needs data, and 1 or more threads")
    program, batches = _calibrated(
        model, data, preprocessing, samples, settings | {"config": config}
    )
    name = Path(model).name if isinstance(model, str | os.PathLike) else model.name
    return reporting.report(program, batches, name, threads)
