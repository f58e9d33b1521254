"""Runs a map of one record on a whole batch, if it has only arithmetic, lookups and parsing.

A loop over the records costs microseconds for each op, which on a wide table is more than the step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tfspark.graph import op_types

# TensorFlow has no rule for these. Each takes the input at this position element by element.
_BY_ELEMENT = dict.fromkeys(op_types.STRING_POINTWISE, 0) | {"LookupTableFindV2": 1}
_VECTORIZED = op_types.ELEMENTWISE.union(
    op_types.RESHAPES,
    op_types.REDUCTIONS,
    op_types.SHAPE_READERS,
    _BY_ELEMENT,
    ["Bucketize", "ConcatV2", "Const", "DecodeCSV", "Fill", "NoOp", "OneHot", "Pack"],
    ["ParseExampleV2", "Range", "ReadVariableOp", "StridedSlice", "Unpack"],
)


def vectorized(
    function: Callable[[Mapping[int, tf.Tensor]], list[tf.Tensor]], batch: Mapping[int, tf.Tensor]
) -> list[tf.Tensor] | None:
    """Return the results of ``function`` for each record, or None if it needs a loop."""

    def checked(record: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        first, results = len(graph.get_operations()), function(record)
        for op in graph.get_operations()[first:]:
            is_fixed = all(each.shape.is_fully_defined() for each in op.outputs)
            if op.type not in op_types.PLACEHOLDERS and not (is_fixed and op.type in _VECTORIZED):
                raise ValueError(op.type)
        return results

    @tf.function(autograph=False)
    def at_once() -> list[tf.Tensor]:
        return tf.vectorized_map(checked, batch, fallback_to_while_loop=False)

    for kind in _BY_ELEMENT:  # the registry is private
        pfor._pfor_converter_registry.setdefault(kind, _convert_by_element)
    try:
        return at_once()
    except (ValueError, pfor.ConversionNotImplementedError):  # as for a slice that a record chooses
        return None


def _convert_by_element(given: Any) -> Any:
    op, own = given.op, _BY_ELEMENT[given.op_type]
    inputs = [
        given.stacked_input(n) if n == own else given.unstacked_input(n)
        for n in range(given.num_inputs)
    ]
    attrs = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
    copy = tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attrs)
    return pfor.wrap(copy.outputs[0], True)
