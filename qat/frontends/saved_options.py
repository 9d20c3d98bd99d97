"""The widths that saved ranges and weights were trained at."""

import tensorflow as tf

from qat.config import Config
from qat.errors import QatError


def require_same_widths(saved: str, config: Config) -> None:
    if saved != config.widths():
        raise QatError(
            f"the file was trained with {saved}, but this model has {config.widths()}. Quantize it "
            "with the file's options. To go on at other widths, then quantize qat.strip(model)"
        )


class SavedWidths(tf.train.experimental.PythonState):
    """Their place in a tf.train.Checkpoint."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def serialize(self) -> str:
        return self._config.widths()

    def deserialize(self, string_value: str) -> None:
        require_same_widths(tf.compat.as_str(string_value), self._config)
