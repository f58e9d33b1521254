"""Walks a graph to find what tensors depend on, and which variables they write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf

from tfspark.graph import op_types


def ancestors(
    roots: Iterable[tf.Tensor | tf.Operation],
    fed: Collection[tf.Tensor] = (),
    follow: Callable[[tf.Operation], Iterable[tf.Tensor | tf.Operation]] | None = None,
) -> set[tf.Operation]:
    """The ops that ``roots`` depend on, up to and including those of the ``fed`` tensors.

    ``follow`` gives the edges to walk from an op; the default is its data and control inputs.
    """
    stops = {tensor.op for tensor in fed if len(tensor.op.outputs) == 1}
    found: set[tf.Operation] = set()
    waiting = list(roots)
    while waiting:
        element = waiting.pop()
        op = element if isinstance(element, tf.Operation) else element.op
        if op not in found:
            found.add(op)
            if op not in stops:
                waiting.extend(follow(op) if follow else (*op.inputs, *op.control_inputs))
    return found


def descendants(
    sources: Iterable[tf.Operation], within: Collection[tf.Operation], controlled: bool = False
) -> set[tf.Operation]:
    """``sources``, and the ops that use their values or, if ``controlled``, wait for them."""
    users = defaultdict(list)
    for op in within:
        for source in (*(t.op for t in op.inputs), *(op.control_inputs if controlled else ())):
            users[source].append(op)
    return ancestors(sources, follow=users.__getitem__)


def value_ancestors(tensor: tf.Tensor) -> set[tf.Operation]:
    """The ops whose values, and not merely whose shapes, flow into ``tensor``."""
    return ancestors(
        [tensor], follow=lambda op: () if op.type in op_types.SHAPE_READERS else op.inputs
    )


def bodies(op: tf.Operation) -> list[tf.Graph]:
    """The graphs of a ``cond``, ``case`` or ``while_loop`` op's branches or body.

    Reads private attributes: the public function definitions lack the ops' Python tracebacks.
    """
    names = ["_true_graph", "_false_graph", "_cond_graph", "_body_graph"]
    if op.type in ("Case", "StatelessCase"):
        names = [f"_branch_graph_{index}" for index in range(len(op.get_attr("branches")))]
    return [getattr(op, name) for name in names if hasattr(op, name)]


def nested_ops(graph: tf.Graph) -> Iterator[tf.Operation]:
    for op in graph.get_operations():
        yield op
        for body in bodies(op):
            yield from nested_ops(body)


def unfed(ops: Iterable[tf.Operation], fed: Collection[tf.Tensor]) -> list[tf.Operation]:
    """The placeholders among ``ops`` that are not in ``fed``."""
    fed_ops = {tensor.op for tensor in fed}
    missing = (op for op in ops if op.type in op_types.PLACEHOLDERS and op not in fed_ops)
    return sorted(missing, key=lambda op: op.name)


def is_written(variable: tf.Operation, among: Collection[tf.Operation]) -> bool:
    """Whether one of the ops ``among`` may change the variable."""
    is_resource = variable.type == "VarHandleOp"
    seen, waiting = set(), [variable.outputs[0]]
    while waiting:
        tensor = waiting.pop()
        for op in tensor.consumers():
            if op not in among or (op, tensor.name) in seen:
                continue
            seen.add((op, tensor.name))
            if op.type in (op_types.HANDLE_FORWARDERS if is_resource else op_types.REF_FORWARDERS):
                waiting.extend(out for out in op.outputs if out.dtype == tensor.dtype)
            elif op_types.is_write(op.type):
                if op.inputs[0] is tensor or (is_resource or "Apply" in op.type):
                    return True
            elif is_resource and _function_writes(op, tensor):
                return True
    return False


def _function_writes(op: tf.Operation, handle: tf.Tensor) -> bool:
    """Reads the private attribute in which a call or a branch lists its read-only resources."""
    attributes = op.node_def.attr
    if not any(value.HasField("func") or value.list.func for value in attributes.values()):
        return False
    read_only = attributes["_read_only_resource_inputs"].list.i
    return any(item is handle and index not in read_only for index, item in enumerate(op.inputs))


def increment_of(write: tf.Operation) -> tf.Tensor | None:
    """What the op adds to a resource variable, in either spelling, or None for any other op."""
    if write.type != "AssignVariableOp":
        return write.inputs[1] if write.type == "AssignAddVariableOp" else None
    handle, value = write.inputs
    while value.op.type in ("Identity", "Cast"):
        value = value.op.inputs[0]
    added = [
        t for t in value.op.inputs if t.op.type != "ReadVariableOp" or t.op.inputs[0] is not handle
    ]
    return added[0] if value.op.type in op_types.ADDITIONS and len(added) == 1 else None
