"""Warns when outputs are computed with batch norm or dropout in training mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.graph.op_types import IDENTITIES, SWITCHES
from tfspark.graph.source_map import where
from tfspark.graph.traversal import ancestors, bodies
from tfspark.log import warn

# NumPy's equivalents of the ops that usually lie between a flag or a rate and its use.
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*IDENTITIES, *SWITCHES, "Cast", "Squeeze"], lambda value, *_: value),
    "Equal": np.equal,
    "LogicalNot": np.logical_not,
    "Sub": np.subtract,
}


def warn_if_training(ops: Set[tf.Operation], constants: Mapping[tf.Tensor, np.ndarray]) -> None:
    """Warn of the first training-mode op among ``ops`` that runs when ``constants`` are fed."""
    fed = {tensor.op: value for tensor, value in constants.items() if tensor.op in ops}
    # A fed value may turn training off in a way that cannot be followed here, such as tf.where.
    has_flag = bool(fed) or any(op.type == "PlaceholderWithDefault" for op in ops)
    for op in sorted(ops, key=lambda op: op.name):
        if op.type in ("If", "StatelessIf") and (branches := bodies(op)):
            predicate = _constant(op.inputs[0], fed)
            taken = [] if predicate is None else branches[0 if predicate else 1].get_operations()
            found = next(filter(_training_layer, taken), None)
        else:
            found = op if _training_layer(op) and _is_active(op, fed, has_flag) else None
        if found is not None:
            warn(
                f"{_training_layer(found)} is in training mode in these outputs; build them with "
                "is_training=False, or make that a placeholder and give it in tensor_with_value"
                + where(found)
            )
            return


def is_training_batch_norm(op: tf.Operation) -> bool:
    return op.type.startswith("FusedBatchNorm") and op.get_attr("is_training")


def value_inputs(op: tf.Operation) -> Sequence[tf.Tensor]:
    """Fused batch norm in training mode takes the moving statistics only to update them."""
    return op.inputs[:3] if is_training_batch_norm(op) else op.inputs


def _training_layer(op: tf.Operation) -> str | None:
    if is_training_batch_norm(op):
        # tf-keras's layer norm uses this kernel too, on one row whose channels are the records.
        return None if op.inputs[0].shape[:1] == [1] else "batch norm"
    return "dropout" if "RandomUniform" in op.type and "dropout" in op.name.lower() else None


def _is_active(op: tf.Operation, fed: Mapping[tf.Operation, Any], has_flag: bool) -> bool:
    """Whether the op is in branches that are taken and, for dropout, has a rate above zero."""
    taken = list(_branches_taken(op, fed))
    if False in taken or (has_flag and None in taken):
        return False
    if is_training_batch_norm(op):
        return True
    masks = [user for user in op.outputs[0].consumers() if user.type == "GreaterEqual"]
    if any(np.all(_constant(mask.inputs[1], fed) == 0) for mask in masks):
        return False
    return bool(taken) or not has_flag


def _branches_taken(op: tf.Operation, fed: Mapping[tf.Operation, Any]) -> Iterator[bool | None]:
    """For each TF 1 branch around the op, whether it is taken, or None if that is not constant."""

    def within_branch(each: tf.Operation) -> Iterable[Any]:
        return () if each.type in ("Merge", "Exit") else (*each.inputs, *each.control_inputs)

    for each in ancestors([op], follow=within_branch):
        for tensor in within_branch(each):
            if isinstance(tensor, tf.Tensor) and tensor.op.type in SWITCHES:
                predicate = _constant(tensor.op.inputs[1], fed)
                yield None if predicate is None else bool(predicate) == bool(tensor.value_index)


def _constant(tensor: tf.Tensor, fed: Mapping[tf.Operation, Any]) -> Any:
    """The tensor's value, or None. ``tf.get_static_value`` would make the tensor unfeedable."""
    op = tensor.op
    if op in fed:
        return fed[op]
    if op.type == "Const":
        return tf.make_ndarray(op.get_attr("value"))
    if op.type not in _FOLDED:
        return None
    values = [_constant(each, fed) for each in op.inputs]
    return None if any(value is None for value in values) else _FOLDED[op.type](*values)
