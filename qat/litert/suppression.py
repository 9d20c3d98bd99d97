"""Non-max suppression in a form that means the same in LiteRT.

Its op always gives the largest allowed number of boxes, and the converter leaves that padding in.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from qat.frontends.graph.cleaning import constant_node, node
from qat.frontends.graph.graph_defs import rename_inputs

_TYPES = {f"NonMaxSuppressionV{version}": version for version in range(2, 6)}


def cut_off_padding(graph_def: Any) -> None:
    int32, float32 = tf.int32.as_datatype_enum, tf.float32.as_datatype_enum
    for one in [one for one in graph_def.node if one.op in _TYPES]:
        name, version = one.name, _TYPES[one.op]
        if one.attr["pad_to_max_output_size"].b:
            continue
        one.op, one.attr["pad_to_max_output_size"].b = f"NonMaxSuppressionV{max(version, 4)}", True
        added = [
            constant_node(f"{name}/zero", np.zeros([1], np.int32)),
            constant_node(f"{name}/one", np.ones([1], np.int32)),
        ]
        if version == 2:
            added.append(constant_node(f"{name}/any_score", np.array(-np.inf, np.float32)))
            one.input.insert(4, added[-1].name)
        results = [int32, float32] if version == 5 else [int32]
        added.append(
            node(f"{name}/count", "Reshape", f"{name}:{len(results)}", f"{name}/one", T=int32)
        )
        for index, dtype in enumerate(results):
            rename_inputs(graph_def.node, {f"{name}:{index}": f"{name}/valid_{index}"})
            inputs = f"{name}:{index}", f"{name}/zero", f"{name}/count"
            added.append(node(f"{name}/valid_{index}", "Slice", *inputs, T=dtype, Index=int32))
        graph_def.node.extend(added)
