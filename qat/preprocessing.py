"""How data files become a model's inputs. Nothing is guessed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qat.errors import QatError

RESIZINGS = ("stretch", "crop")
SAMPLES = 1000  # The most that a command reads, by default.


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The model gets (value - mean) / std, where an image's values are 0 to 255.

    Attributes:
        mean, std: One number, or one for each channel in the model's order.
        resize: For an image of another size than the model's: "stretch", or "crop" its middle.
        bgr: The model takes its channels in the order blue, green, red.
    """

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: str | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.resize not in (None, *RESIZINGS):
            raise QatError(f"resize is {self.resize!r}; use one of {RESIZINGS}")
        for name, least in (("mean", -math.inf), ("std", 0)):
            given = getattr(self, name)
            values = () if given is None else given if hasattr(given, "__len__") else [given]
            if isinstance(given, str) or not all(least < value < math.inf for value in values):
                wanted = "positive" if least == 0 else "finite"
                raise QatError(f"{name} is {given!r}; use {wanted} numbers")

    @property
    def states_scale(self) -> bool:
        return self.mean is not None or self.std is not None
