"""Sets up the process for a TF1-era script and runs it."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

from qat.errors import QatError


def _is_module(name: str) -> bool:
    """Looks without importing, since the aliases are not in place yet."""
    top, *parts = name.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None or not parts:
        return spec is not None
    paths = [Path(folder, *parts) for folder in spec.submodule_search_locations or ()]
    return any(path.with_suffix(".py").is_file() or path.is_dir() for path in paths)


def launch(script: str, flags: list[str], tf2: bool, delay: int | None) -> None:
    is_file = os.path.isfile(script)
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)) if is_file else os.getcwd())
    if not is_file and not _is_module(script):
        raise QatError(f"{script} is neither a file nor a module that Python can find")
    if importlib.util.find_spec("tf_slim") is None:
        raise QatError("`qat run` needs tf-slim: pip install tf-slim")
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Read when TensorFlow is imported.

    from qat.integrations import aliases, hooks

    hooks.install(delay)
    aliases.install(tf2 or script.removesuffix(".py").endswith(("_tf2", "exporter_main_v2")))
    sys.argv = [script, *flags]
    if is_file:
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
