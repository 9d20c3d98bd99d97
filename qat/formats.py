"""The version of what `qat` saves. docs/formats.md describes it."""

from qat.errors import QatError

FORMAT_VERSION = 1


def require_readable(version: int) -> None:
    if version > FORMAT_VERSION:
        raise QatError(
            f"this model has format version {version}, and this qat reads versions up to "
            f"{FORMAT_VERSION}; upgrade qat"
        )
