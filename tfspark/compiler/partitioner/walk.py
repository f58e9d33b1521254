"""The partitioner's walk through a graph, which shows more than the shape checker's needs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from tfspark.graph import op_types, per_record
from tfspark.graph.symbolic.interpreter import Interpreter, Walk
from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.recorder import Frame
from tfspark.graph.symbolic.schedule import SWITCH
from tfspark.graph.symbolic.sparse import SEGMENT_IDS, column_taken
from tfspark.graph.symbolic.stored import op_definition
from tfspark.graph.symbolic.values import OpResult, Spec, Value, element_count

#: The type of the op that takes the inputs of a loop, a branch or a call, and passes them in.
ENTRY = "Entry"
#: These ops give as many rows as the data selects.
SELECTING = frozenset({"SparseFillEmptyRows", "Unique", "Where"}) | op_types.SPARSE_ROW_GRADIENTS
# The name scopes of TensorFlow's ragged ops, whose row offsets are right for the worker's rows.
# Slicing is not among them, because it can reorder the rows.
_RAGGED_LIBRARY = re.compile(r"(^|/)(Ragged(?!GetItem)|RowPartition)[A-Z]\w*/")
_COMPARED_DEPTH = 12


def is_ragged_op(op: OpResult) -> bool:
    return _RAGGED_LIBRARY.search(op.node.name) is not None


def is_padded_result(op: OpResult) -> bool:
    """Whether it is the result of a ``per_record`` call, padded to the longest of the batch."""
    is_result = op.type == "Reshape" and per_record.PADDED_RESULT.search(op.node.name) is not None
    return is_result and None in op.outputs[0].dims[1:] and op.outputs[0].dims[0] is not None


@dataclass
class Selections:
    """Stands in for each number of rows that the data decides, with a prime times the batch size.

    The shapes of gradients then fold as they do for a batch axis, and a size tells its selection.
    """

    rows: int
    unused: Iterator[int]
    # The sums over a sparse tensor's rows that lack any empty rows at the end, if they may.
    padded: set[Node] | None
    primes: dict[Hashable, int] = field(default_factory=dict)
    keys: dict[Hashable, int] = field(default_factory=dict)  # numbers the masks and their parts
    distinct: set[int] = field(default_factory=set)  # the primes of those that ``tf.unique`` made
    unfit: set[int] = field(default_factory=set)  # the graph fails with these, so they stay unknown

    def size(self, key: Hashable, is_distinct: bool = False) -> int | None:
        if key not in self.primes:
            self.primes[key] = next(self.unused)
        self.distinct.update([self.primes[key]] * is_distinct)
        return None if self.primes[key] in self.unfit else self.primes[key] * self.rows

    def prime_in(self, number: object) -> int | None:
        primes = self.primes.values() if type(number) is int and number else ()
        return next((prime for prime in primes if number % prime == 0), None)  # type: ignore[operator]


class BatchWalk(Walk):
    """Adds ``ENTRY`` ops, follows the stacks of TF 1's loops, and fills in ``selections``."""

    def __init__(
        self,
        interpreter: Interpreter,
        feeds: Mapping[Node, Spec],
        open_size: int | None,
        selections: Selections | None,
        adds_entries: bool,
    ) -> None:
        super().__init__(interpreter, feeds)
        self._open_size, self._selections = open_size, selections
        self._entered = SWITCH | op_types.FUNCTION_CALLS if adds_entries else set()
        self._pushed: dict[Node, Value] = {}  # what each stack may hold
        self._keys = selections.keys if selections else {}
        self._known_keys: dict[tuple[Value, int], Hashable] = {}

    def apply(self, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame) -> None:
        if node.type in self._entered:
            inputs = self.add(node, ENTRY, inputs, [value.spec for value in inputs], frame).outputs
        if node.type == "StackPopV2" and (held := self._pushed.get(origin(inputs[0]).op.node)):
            self.set(node, [self.forward(node, held, frame, after)], frame)
            return
        super().apply(node, list(inputs), after, frame)
        if node.type in op_types.LOOPS:  # or its results would be tensors of its last turn
            results = filter(None, frame.outputs[node])
            frame.outputs[node] = [self.forward(node, value, frame) for value in results]
        if node.type == "StackPushV2":
            stack, value = origin(inputs[0]).op.node, inputs[1]
            earlier = self._pushed.get(stack)
            self._pushed[stack] = self.merge(node, [earlier, value], frame) if earlier else value
        op = frame.done.get(node)
        if op and self._open_size and is_padded_result(op):
            shape = tuple(self._open_size if size is None else size for size in op.outputs[0].dims)
            op.outputs[0].spec = op.outputs[0].spec._replace(shape=shape)
        if op and op.type == node.type and self._selections and not per_record.scope_of(node.name):
            self._fill(op, self._selections)

    def _fill(self, op: OpResult, selections: Selections) -> None:
        outputs = [value for value in op.outputs[:2] if value.dims[:1] == (None,)]
        size: int | None
        if outputs and is_ragged_op(op) and op.type in (*SELECTING, "GatherV2"):
            size = selections.size("ragged")  # ragged ops check for themselves that rows agree
        elif op.type == "RaggedGather":
            outputs, size = op.outputs[-1:], selections.size("ragged")
            if rows := element_count(op.inputs[-1].shape):
                op.outputs[0].spec = op.outputs[0].spec._replace(shape=(rows + 1,))
        elif outputs and op.type == "RaggedTensorToTensor":
            is_splits = op.node.attrs["row_partition_types"].list.s[0] == b"ROW_SPLITS"
            splits = op.inputs[3].dims[0] if is_splits and op.inputs[3].dims else None
            size = splits and splits - 1
        elif outputs and op.type in SELECTING:
            source = origin(op.inputs["Grad" in op.type]).behind(op_types.RESHAPES)
            if not any(size and size % selections.rows == 0 for size in source.dims):
                return
            key = op.type, self._key(source, _COMPARED_DEPTH)
            size = selections.size(key, op.type == "Unique" or "Grad" in op.type)
        elif outputs and op.type in SEGMENT_IDS and selections.padded is not None:
            ids = origin(op.inputs[SEGMENT_IDS[op.type]]).behind(op_types.IDENTITIES | {"Cast"})
            if column_taken(ids.op) != 0:
                return
            # A graph that fails with any other number of segments has one for each record.
            size = selections.size((op.node, op.scope)) or selections.rows
            selections.padded.update([op.node] * (size == selections.rows))
        elif op.type in ("ConcatV2", "Pad", "PadV2") and op.outputs:
            self._fill_joined(op, selections)
            return
        else:
            return
        for value in outputs:
            value.spec = value.spec._replace(shape=(size, *value.dims[1:]))

    def _fill_joined(self, op: OpResult, selections: Selections) -> None:
        """Selections that are laid end to end make another one."""
        (output,), shape = op.outputs, list(op.outputs[0].dims)
        parts = [value.dims for value in op.inputs if len(value.dims) == len(shape)]
        for axis, size in enumerate(shape):
            sizes = tuple(part[axis] for part in parts)
            primes = set(map(selections.prime_in, sizes)) - {None}
            if primes and size and size % selections.rows == 0 and not selections.prime_in(size):
                shape[axis] = selections.size(sizes, bool(primes & selections.distinct))
                output.spec = output.spec._replace(shape=tuple(shape))

    def _key(self, value: Value, depth: int) -> Hashable:
        """Equal for two tensors that are computed alike, as when a mask is written out twice."""
        value = origin(value)
        op = value.op
        is_plain = op.type == op.node.type != "Merge" and not _is_stateful(op.type)
        if not (depth and is_plain and (op.inputs or "value" in op.node.attrs)):
            return op.node, op.scope, value.index
        if (value, depth) not in self._known_keys:
            key = op.node.signature, value.index, *(self._key(v, depth - 1) for v in op.inputs)
            self._known_keys[value, depth] = self._keys.setdefault(key, len(self._keys))
        return self._known_keys[value, depth]


def passed_on(value: Value) -> Value | None:
    """The input that the tensor is a copy of, if it is one."""
    op = value.op
    if op.type in (ENTRY, "IdentityN"):
        return op.inputs[value.index] if value.index < len(op.inputs) else None
    return op.inputs[0] if op.type in op_types.IDENTITIES and op.inputs else None


def origin(value: Value) -> Value:
    while earlier := passed_on(value):
        value = earlier
    return value


def _is_stateful(op_type: str) -> bool:
    return getattr(op_definition(op_type), "is_stateful", True)
