"""Writing files."""

import os
import secrets
from pathlib import Path

from qat.errors import QatError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """On any failure, an earlier file at `path` stays as it was."""
    if os.fspath(path).endswith(os.sep):
        raise QatError(f"cannot write {path}: it names a folder, not a file")
    target = Path(path).resolve()
    draft = target.parent / f".qat-{secrets.token_hex(8)}"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise QatError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
