"""Updates a TF1 graph's ranges once in each run that computes gradients.

A script collects its update ops before the rewrite, so the gradient itself has to wait for ours.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import tensorflow as tf

from qat import tf_private
from qat.kernels.interface import Backend, Edge, LayerOutput, Rounded
from qat.ranges import widest
from qat.rewriters.dataflow import producers, reachable
from qat.rewriters.lowering import Backends

_NAMES = "_qat_commit"  # A marked op's own name and the commit's, which an import may prefix.


def _collection(commit: tf.Operation) -> tuple[str, str]:
    """Not a string, so it stays out of a saved meta graph."""
    return _NAMES, commit.name


@tf.RegisterGradient("QatCommit")
def _wait_for_commit(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    own_name, commit_name = (name.decode() for name in op.get_attr(_NAMES))
    commit = op.graph.get_operation_by_name(op.name.removesuffix(own_name) + commit_name)
    for sources in op.graph.get_collection(_collection(commit)):
        sources.include_all_behind(op)
    with tf.control_dependencies([commit]):
        return tf.identity(gradient)


class _Sources:
    """Narrows each range to the clones that get a gradient, as a validation tower does not."""

    def __init__(self, observations: Sequence[Sequence[Rounded]]) -> None:
        self._observations = observations
        self._behind: set[tf.Operation] = set()
        self._chosen = [0] * len(observations)
        self.slots = [tf.identity(_combined(some)) for some in observations]

    def include_all_behind(self, op: tf.Operation) -> None:
        if op in self._behind:
            return
        self._behind |= set(reachable([op], lambda o: () if o in self._behind else producers(o)))
        for index, some in enumerate(self._observations):
            chosen = [one for one in some if one.edge.grid.packed.op in self._behind]
            if len(some) > 1 and len(chosen) > self._chosen[index]:
                self._chosen[index], slot = len(chosen), self.slots[index].op
                with tf.control_dependencies(None), slot.graph.device(slot.device or None):
                    tf_private.repoint(slot, 0, _combined(chosen))


def _combined(some: Sequence[Rounded]) -> tf.Tensor:
    return widest([one.observed for one in some])


@dataclass(frozen=True)
class _Marking:
    """A Backend that marks each tensor through which a gradient can enter its ops."""

    backend: Backend
    mark: Callable[[tf.Tensor], tf.Tensor]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def dequantize(self, x: Edge) -> tf.Tensor:
        return self.mark(self.backend.dequantize(x))

    def layer(self, *args: Any) -> LayerOutput:
        output = self.backend.layer(*args)
        return (
            output
            if output.convolved is None
            else output._replace(convolved=self.mark(output.convolved))
        )


class Committing:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._marked: list[tf.Operation] = []

    def _mark(self, tensor: tf.Tensor) -> tf.Tensor:
        self._marked.append(tf.identity(tensor).op)
        return self._marked[-1].outputs[0]

    def __call__(self, device: str) -> Backend:
        return cast(Backend, _Marking(self._backends(device), self._mark))

    def on_gradient(
        self,
        observations: Mapping[str, Sequence[Rounded]],
        commit: Callable[[tf.Tensor], tf.Operation],
    ) -> None:
        """`commit` takes one observed row for each key. All clones' gradients wait for its op."""
        sources = _Sources(list(observations.values()))
        op = commit(tf.stack(sources.slots))
        op.graph.add_to_collection(_collection(op), sources)
        for marked in self._marked:
            tf_private.set_attribute(marked, "_gradient_op_type", s=b"QatCommit")
            names = [marked.name.encode(), op.name.encode()]
            tf_private.set_attribute(marked, _NAMES, list={"s": names})
