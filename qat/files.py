"""Writing files."""

import os
import secrets
from pathlib import Path

from qat.errors import QatError


def require_writable(path: str | os.PathLike[str], *sources: object) -> None:
    """Fails early, before a long job. The file must not replace one of the job's `sources`."""
    target = Path(path).resolve()
    if os.fspath(path).endswith(os.sep) or target.is_dir():
        raise QatError(f"cannot write {path}: it names a folder, not a file")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise QatError(f"cannot write {path}: {target.parent} is no folder that you can write to")
    if any(isinstance(one, str | os.PathLike) and Path(one).resolve() == target for one in sources):
        raise QatError(f"cannot write {path}: it is one of the inputs; name another file")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """On any failure, an earlier file at `path` stays as it was."""
    require_writable(path)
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
