"""Opens a model file of any kind as a Program."""

import os
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError, first_line
from qat.frontends.graph import graph_defs, model_graph
from qat.frontends.graph.model_graph import Ends
from qat.frontends.graph.record import records_in
from qat.frontends.keras import files as keras_files
from qat.frontends.program import Program

_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")


def _from_graph(graph_def: Any, path: str, *args: Any, **kwargs: Any) -> Program:
    if not graph_def.node:
        raise QatError(f"{path} holds no graph")
    if records_in(graph_def.node):
        raise QatError(f"{path} was quantized by qat already; give its eval graph to `qat export`")
    return model_graph.program(graph_def, *args, **kwargs)


def _signature(loaded: Any, path: Path) -> Any:
    names = [name for name in loaded.signatures if name != "__saved_model_init_op"]
    if "serving_default" not in names and len(names) != 1:
        raise QatError(
            f"{path} has the signatures {names}; save it with one, or one named serving_default"
        )
    return loaded.signatures["serving_default" if "serving_default" in names else names[0]]


def _saved_model(path: Path, given: Ends, config: Config) -> Program:
    try:
        loaded = tf.saved_model.load(str(path))
        signature = _signature(loaded, path)
        frozen, graph_def = tf_private.frozen(signature)
    except QatError:
        raise
    except Exception as error:
        raise QatError(f"cannot read {path} as a SavedModel: {first_line(error)}") from None
    names = tf_private.argument_names(signature)
    inputs = {name: tensor.name for name, tensor in zip(names, frozen.inputs, strict=True)}
    results = zip(sorted(signature.structured_outputs), frozen.outputs, strict=True)
    outputs = {name: tensor.name for name, tensor in results}
    constants = {graph_defs.node_name(inputs.get(n, n)): v for n, v in given.constants.items()}
    output_names = list(given.outputs or outputs)
    given = Ends(
        [inputs.get(name, name) for name in given.inputs],
        [outputs.get(name, name) for name in output_names],
        given.input_shapes,
        constants,
    )
    aliases = {tensor: name for name, tensor in inputs.items()}
    return _from_graph(
        graph_def, str(path), given, config, aliases=aliases, output_names=output_names
    )


def _latest_checkpoint(folder: Path) -> str:
    """By its step. The folder's `checkpoint` file has paths that go stale when it is moved."""

    def step(meta: Path) -> list[int]:
        return list(map(int, re.findall(r"\d+", meta.stem)[-1:]))

    metas = sorted(folder.glob("*.meta"), key=step)
    if len({re.sub(r"-\d+$", "", meta.stem) for meta in metas}) > 1:
        raise QatError(f"{folder} has several checkpoints, such as {metas[-1].stem}; name one")
    return str(metas[-1].with_suffix("") if metas else folder)


def open_model(source: str | os.PathLike[str], given: Ends, config: Config) -> Program:
    path = Path(source)
    if path.name in ("saved_model.pb", "saved_model.pbtxt") and path.exists():
        path = path.parent
    if path.is_dir() and any(path.glob("saved_model.pb*")):
        return _saved_model(path, given, config)
    if path.is_file() and path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        return keras_files.program(path, given, config)
    prefix = _latest_checkpoint(path) if path.is_dir() else _CHECKPOINT_PART.sub("", str(path))
    if os.path.isfile(f"{prefix}.meta"):
        meta = graph_defs.read_proto(f"{prefix}.meta", tf.compat.v1.MetaGraphDef())
        return _from_graph(meta.graph_def, prefix, given, config, prefix)
    if os.path.isfile(f"{prefix}.index"):
        raise QatError(f"{prefix} has no .meta file, so it holds only weights; give a saved model")
    if path.is_file() and path.suffix.lower() in (".pb", ".pbtxt"):
        graph_def = graph_defs.read_proto(path, tf.compat.v1.GraphDef())
        return _from_graph(graph_def, str(path), given, config)
    raise QatError(
        f"{path} {'is no model' if path.exists() else 'does not exist'}; give a .pb, .pbtxt, "
        ".keras or .h5 file, a SavedModel, or a TF1 checkpoint with its .meta"
    )
