"""The error that `qat` raises."""


class QatError(ValueError):
    """A model, option or file that `qat` cannot use. The message gives the cause and the cure."""
