"""The error that `qat` raises."""


class QatError(ValueError):
    """A model, option or file that `qat` cannot use. The message gives the cause and the cure."""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of ours."""
    lines = str(getattr(error, "message", error)).strip().splitlines() or [type(error).__name__]
    return lines[0][:240].rstrip(". ")
