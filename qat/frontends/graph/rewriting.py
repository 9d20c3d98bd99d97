"""Rewrites a TF1 graph in place, for training or for evaluation."""

import re

import tensorflow as tf

from qat import tf_private
from qat.config import Config
from qat.errors import QatError
from qat.frontends.graph import record as records
from qat.frontends.graph.commit import Committing
from qat.frontends.graph.held_tensors import pass_through
from qat.frontends.graph.network import GraphNames, find_network, variable_behind
from qat.kernels.portable import Portable
from qat.kernels.staging import Imported
from qat.ranges import STATE_SIZE, Ranges
from qat.rewriters.learning import learning_phase
from qat.rewriters.lowering import Backends, Lowering, backends_for, placed_like
from qat.rewriters.patterns.epilogue import Linear
from qat.rewriters.phase import Phase, inference_phase, training_phase
from qat.rewriters.plan import Plan
from qat.rewriters.planner import make_plan

_GRADIENT_SCOPE = re.compile(r"(^|/)gradients(_\d+)?/")
_OPTIMIZER_OP = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")


@tf_private.plain_shapes()
def plan_graph(graph: tf.Graph, config: Config, scope: str | None = None) -> Plan:
    """Raises if the graph cannot be rewritten, and changes nothing."""
    ops = graph.get_operations()
    for op in ops:
        if _OPTIMIZER_OP.match(op.type) or _GRADIENT_SCOPE.search(op.name):
            raise QatError(
                f"the graph already has gradients ({op.name}); rewrite it after building the "
                "loss and before the optimizer"
            )
    earlier = records.records_in(ops)
    ours = tuple(f"{record.state_scope}/" for record in earlier)
    flow = find_network([op for op in ops if not op.name.startswith(ours)], scope)
    replaced = {name for record in earlier for name in record.replaced}
    overlap = (op.name in replaced and any(map(flow.is_activation, op.outputs)) for op in flow.ops)
    if earlier and (not scope or any(overlap)):
        raise QatError("this graph is already quantized; rewrite it once")
    if any(op.type.startswith("FakeQuant") for op in flow.ops):
        raise QatError("this graph already has FakeQuant ops; build it without them")
    plan = make_plan(flow, config, GraphNames())
    config.require_rules_to_match(row.path for row in plan)
    if not plan.has_kernels:
        where = f"the scope {scope!r}" if scope else "the graph"
        raise QatError(
            f"there is nothing to quantize: {where} has no float32 convolution or dense layer on "
            f"a variable that qat supports and the rules leave in.\n{plan}"
        )
    plan.require_options_met()
    return plan


def _variable(name: str, value: object, dtype: tf.DType) -> tf.Variable:
    with tf.compat.v1.get_default_graph().name_scope(None):
        # The closing slash claims the exact name, whatever scopes exist.
        return tf.compat.v1.Variable(value, False, name=f"{name}/", dtype=dtype, use_resource=True)


def _kernels(plan: Plan) -> list[Linear]:
    details = (layer.match.detail for layer in plan.layers)
    return [one for one in details if isinstance(one, Linear) and one.kernel is not None]


def _lower(plan: Plan, phase: Phase, backends: Backends, record: records.Record) -> Lowering:
    outputs = [layer.match.output for layer in plan.layers]
    held = outputs + [linear.convolved for linear in _kernels(plan)]
    lowering = Lowering(plan, phase, backends, held, lambda x: tf.identity(x, "exit"))
    record.exits = {lowering.resolve(tensor).name: tensor.name for tensor in outputs}
    replaced = set(record.replaced)
    for tensor in {tensor.name: tensor for tensor in held}.values():
        with placed_like(tensor.op):
            readers = [op for op in tensor.consumers() if op.name not in replaced]
            pass_through(tensor, lowering.resolve(tensor), readers)
    return lowering


def _rewrite(plan: Plan, backends: Backends, record: records.Record) -> None:
    keys = plan.range_keys
    wanted_widths = [plan.config.widths()]  # Freezing fails on a scalar string.
    home = next(filter(None, (variable_behind(one.kernel) for one in _kernels(plan))))
    # Workers share them on a parameter server. Otherwise a GPU should not wait for the host.
    with placed_like(home if "job:" in home.device else plan.nodes[0].match.output.op):
        zeros = [0.0] * STATE_SIZE
        ranges = Ranges(
            {key: _variable(records.range_variable(key), zeros, tf.float32) for key in keys},
            _variable(record.step_variable, 0, tf.int64),
        )
        with tf.device("CPU:0"):
            widths = _variable(record.widths_variable, wanted_widths, tf.string)
        table, step = ranges.read(keys), ranges.step.read_value()

    if record.training:
        committing = Committing(backends)
        # Whatever a script trains, the last layer is nearly always part of it.
        anchors = [
            tensor for tensor in _kernels(plan)[-1].tensors().values() if tensor.dtype == tf.float32
        ]
        phase = learning_phase(
            plan, training_phase(plan, table, step), ranges, table, step, anchors
        )
        lowering = _lower(plan, phase, committing, record)
        committing.on_gradient(
            lowering.observations,
            lambda seen: tf.group(
                ranges.commit(keys, table, seen, step, phase.held), widths.assign(wanted_widths)
            ),
        )
        tf.constant(record.encode(), name=records.NAME)
        return
    message = ["The checkpoint was trained with", widths, "but this graph has", wanted_widths]
    check = tf.raw_ops.Assert(condition=tf.equal(widths, wanted_widths)[0], data=message)
    carrier = tf.constant(b"", name=records.NAME)
    with tf.control_dependencies([check, carrier]):  # Keeps both in a frozen copy.
        table = tf.identity(table)
    _lower(plan, inference_phase(plan, table, step), backends, record)
    tf_private.set_attribute(carrier.op, "value", tensor=tf.make_tensor_proto(record.encode()))


@tf_private.plain_shapes()
def rewrite(graph: tf.Graph | None, config: Config, scope: str | None, training: bool) -> Plan:
    if graph is None and tf.executing_eagerly():
        raise QatError("there is no graph to rewrite; for a Keras model, use qat.quantize_model")
    graph = graph or tf.compat.v1.get_default_graph()
    if graph.finalized:
        raise QatError("the graph is finalized; rewrite it before creating the session")
    plan = plan_graph(graph, config, scope)
    # With stock ops only, a frozen copy runs without qat.
    stock = Portable(imported=Imported())
    backends = backends_for(plan) if training else lambda device: stock
    state_scope = f"{scope.rstrip('/')}/qat" if scope else "qat"
    with (
        graph.as_default(),
        graph.control_dependencies(None),
        graph.device(None),
        graph.name_scope(f"{state_scope}/"),
    ):
        _rewrite(plan, backends, records.record_of(plan, training, state_scope))
    return plan
