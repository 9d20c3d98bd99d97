"""The Object Detection API's `graph_rewriter` block, for its TF1 scripts."""

from collections.abc import Callable
from typing import Any

from qat import api
from qat.config import Config
from qat.rewriters.plan import Plan


def config_of(graph_rewriter_config: Any) -> Config:
    names = ("delay", "weight_bits", "activation_bits", "symmetric")
    return Config(**{name: getattr(graph_rewriter_config.quantization, name) for name in names})


def build_graph_rewriter(
    graph_rewriter_config: Any, is_training: bool, **options: Any
) -> Callable[[], Plan]:
    """Stands in for `graph_rewriter_builder.build`: the hook rewrites the default graph."""
    config = config_of(graph_rewriter_config).with_options(**options)
    if is_training:
        return lambda: api.create_training_graph(**vars(config))
    return lambda: api.create_eval_graph(**vars(config.with_options(delay=0)))
