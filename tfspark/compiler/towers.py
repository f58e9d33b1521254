"""Cuts a model with several inputs of varying length into towers, which are scored one by one.

No record is padded in scoring, and few records agree in the lengths of all their inputs. A tower,
such as the pooled embedding of one list of ids, needs only its own inputs to agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import tensorflow.compat.v1 as tf

from tfspark.compiler.inference_graph import Tower
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.graph import op_types
from tfspark.graph.symbolic.values import Value
from tfspark.graph.traversal import ancestors

Fields = frozenset[int]


def find_towers(
    batch: SymbolicBatch,
    roots: Sequence[tf.Tensor],
    inputs: Mapping[int, tf.Tensor],
    varying: Mapping[tf.Operation, int],
    is_by_record: Callable[[Value], bool],
) -> tuple[Tower, ...]:
    """Return no towers or several. ``varying`` has the field of each input that must not be padded.

    Fields share a tower if they meet before their tensors have a fixed shape.
    """
    ops = ancestors(roots)
    # A tensor inside a TF 1 loop cannot be fetched, and a draw would differ from run to run.
    if len(set(varying.values())) < 2 or any(
        op.type in op_types.SWITCHES or op_types.is_random(op.type) for op in (*ops, *batch.run.ops)
    ):
        return ()
    values = {node.live: own for node, own in batch.run.outputs.items()}

    def value_of(source: tf.Tensor | tf.Operation) -> Value | None:
        is_known = isinstance(source, tf.Tensor) and source.op in values
        return values[source.op][source.value_index] if is_known else None

    def is_pooled(source: tf.Tensor | tf.Operation) -> bool:
        if (value := value_of(source)) is None or source.op in varying or not source.shape.rank:
            return False
        is_array = source.dtype.is_numpy_compatible and source.shape[1:].is_fully_defined()
        return is_array and value.dims[:1] == (batch.rows,) and is_by_record(value)

    def sources(op: tf.Operation) -> Iterator[tf.Tensor | tf.Operation]:
        """The number of records is the same with padding."""
        for source in (*op.inputs, *op.control_inputs):
            value = None if batch.is_built_in else value_of(source)
            if value is None or value.spec.const != (batch.rows,):
                yield source

    edges = [(source, op) for op in ops for source in sources(op)]
    seen = _fields_seen(edges, varying)
    everything = frozenset(varying.values())
    crossings = [(source, seen[_op(source)], seen[op]) for source, op in edges]
    crossings += [(root, seen[root.op], everything) for root in roots]
    groups = {field: frozenset([field]) for field in everything}
    while True:
        cuts = [
            (source, group, met)
            for source, own, met in crossings
            if own and own <= (group := groups[min(own)]) and not met <= group
        ]
        joined = next((met for source, _, met in cuts if not is_pooled(source)), None)
        if joined is None:
            break
        joined = joined.union(*(groups[field] for field in joined))
        groups |= dict.fromkeys(joined, joined)
    outputs: dict[Fields, dict[str, tf.Tensor]] = defaultdict(dict)
    for tensor, group, _ in cuts:
        outputs[group][tensor.name] = tensor
    return tuple(_tower(group, outputs[group], inputs) for group in sorted(outputs, key=min))


def _fields_seen(
    edges: Sequence[tuple[tf.Tensor | tf.Operation, tf.Operation]],
    varying: Mapping[tf.Operation, int],
) -> Mapping[tf.Operation, Fields]:
    users, seen = defaultdict(list), defaultdict[tf.Operation, Fields](frozenset)
    for source, op in edges:
        users[_op(source)].append(op)
    for placeholder, field in varying.items():
        for op in ancestors([placeholder], follow=users.__getitem__):
            seen[op] |= {field}
    return seen


def _op(source: tf.Tensor | tf.Operation) -> tf.Operation:
    return source.op if isinstance(source, tf.Tensor) else source


def _tower(
    fields: Set[int], outputs: Mapping[str, tf.Tensor], inputs: Mapping[int, tf.Tensor]
) -> Tower:
    ops = ancestors(outputs.values())
    needed = tuple(number for number, tensor in inputs.items() if tensor.op in ops)
    row_bytes = sum(t.shape[1:].num_elements() * t.dtype.size for t in outputs.values())
    return Tower(tuple(sorted(fields)), needed, tuple(sorted(outputs)), row_bytes)
