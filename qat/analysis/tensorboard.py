"""Logs ranges and clipping for TensorBoard."""

import importlib.util
from typing import Any

import tensorflow as tf

from qat.analysis.clipping import ranges_and_clipping
from qat.errors import QatError
from qat.frontends.keras.versions import version_of
from qat.frontends.program import Program
from qat.tuning.batches import first_batch


def callback(program: Program, model: Any, log_dir: str, data: Any) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        raise QatError("TensorFlow writes summaries only with TensorBoard: pip install tensorboard")
    keras = version_of(getattr(getattr(model, "__wrapped__", None), "__self__", model))
    batch = first_batch(data, program.input_specs)
    measure = ranges_and_clipping(program).get_concrete_function(batch)  # type: ignore[attr-defined]
    writer = tf.summary.create_file_writer(log_dir)

    def log(epoch: int, logs: object) -> None:
        with writer.as_default(step=int(program.ranges.step.numpy())):
            for label, values in measure(batch).items():
                for name, value in zip(("low", "high", "clipped"), values.numpy(), strict=True):
                    tf.summary.scalar(f"qat_{name}/{label}", value)
        writer.flush()

    return keras.module.callbacks.LambdaCallback(on_epoch_end=log)
