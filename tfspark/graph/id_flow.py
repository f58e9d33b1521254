"""Follows ids, such as a lookup table's, to the rows and columns of variables that they index."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import tensorflow.compat.v1 as tf

from tfspark.graph import op_types
from tfspark.graph.traversal import ancestors, value_ancestors

_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
_GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"})
SELECTS = frozenset({"Select", "SelectV2"})
_JOINS = frozenset({"ConcatV2", "Pack"})
_READS = op_types.IDENTITIES | {"Cast", "ReadVariableOp"}
# The input whose values such an op only moves or repeats, and the output that gets them.
MOVES = {
    **dict.fromkeys(op_types.REARRANGEMENTS - {"Merge"}, (0, 0)),
    **dict.fromkeys(["BroadcastTo", "Gather", "GatherNd", "GatherV2", "Pad", "PadV2"], (0, 0)),
    **dict.fromkeys(["ReverseV2", "Slice", "StridedSlice", "Tile", "Unique"], (0, 0)),
    "RaggedTensorToTensor": (1, 0),
    "SparseFillEmptyRows": (1, 1),
    "SparseToDense": (2, 0),
}
# The input that has the ids, and the one that gives the encoding's width.
_ENCODINGS = {
    "DenseBincount": (0, 1),
    "OneHot": (0, 1),
    "RaggedBincount": (1, 2),
    "SparseBincount": (1, 3),
}
_HASHES = re.compile(r"StringToHashBucket.*|SparseCross.*|Fingerprint|FloorMod|Mod")


@dataclass(frozen=True)
class Span:
    """A stretch of an axis that has one place for each id of a table."""

    table: str
    start: int
    width: int


@dataclass(frozen=True)
class _Ids:
    table: str


@dataclass(frozen=True)
class _Lost:
    """The tensor depends on a table's ids in a way that is not followed."""

    table: str


#: Spans say that a tensor's last axis has them, as a one-hot or a multi-hot encoding does.
_Mark: TypeAlias = _Ids | _Lost | tuple[Span, ...]


@dataclass
class IdFlow:
    """Each attribute is by a variable's name."""

    #: For each op that gathers its rows, the table that gives the ids, or None for other ids.
    rows: dict[str, list[str | None]] = field(default_factory=lambda: defaultdict(list))
    #: For each op that pairs it with an encoding, its axis, and the encoding's spans.
    spans: dict[str, list[tuple[int, tuple[Span, ...]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    #: A table whose ids reach it in some other way.
    lost: dict[str, str] = field(default_factory=dict)
    #: Those whose rows are chosen by a hash, so that another size gives each token another row.
    hashed: set[str] = field(default_factory=set)


def follow_ids(ops: Collection[tf.Operation], tables: Collection[str]) -> IdFlow:
    """Follow the ids of the named tables or ``Bucketize`` ops through the forward pass."""
    walk = _Walk(tables)
    for op in _forward(ops):
        walk.visit(op)
    return walk.flow


def variables_reached(
    ops: Collection[tf.Operation], sources: Collection[tf.Operation]
) -> Iterator[tuple[tf.Operation, set[str], set[str]]]:
    """Yield each source, the variables whose rows it chooses, and the others that it reaches."""
    ordered = _forward(ops) if sources else []
    places = {op: place for place, op in enumerate(ordered)}
    for source in (op for op in ordered if op in sources):
        walk, waiting, seen = _Walk(()), [places[source]], {source}
        walk.start(source)
        while waiting:
            if (op := ordered[heapq.heappop(waiting)]) is not source:
                walk.visit(op)
            for user in (u for t in op.outputs if t in walk.marks for u in t.consumers()):
                if user in places and user not in seen:
                    seen.add(user)
                    heapq.heappush(waiting, places[user])
        yield source, set(walk.flow.rows), {*walk.flow.spans, *walk.flow.lost}


def ids_of(op: tf.Operation) -> tf.Tensor | None:
    """The ids by which the op takes rows of a variable, or that it encodes, if it does either."""
    if op.type in _ENCODINGS:
        return op.inputs[_ENCODINGS[op.type][0]]
    return op.inputs[1] if op.type in _GATHERS and _variable_of(op.inputs[0]) else None


def _forward(ops: Collection[tf.Operation]) -> list[tf.Operation]:
    """The ops in the order of their making, without those of gradients."""
    made = next(iter(ops)).graph.get_operations()
    return [op for op in made if op in ops and not _GRADIENT.search(op.name)]


class _Walk:
    def __init__(self, tables: Collection[str]) -> None:
        self.flow, self._tables = IdFlow(), tables
        self.marks: dict[tf.Tensor, _Mark] = {}

    def start(self, op: tf.Operation) -> None:
        """Take the op's results as ids. A call may also use them itself, on its variables."""
        for tensor in op.outputs:
            self.marks[tensor] = _Ids(op.name) if tensor.dtype.is_integer else _Lost(op.name)
        variables = filter(None, map(_variable_of, op.inputs))
        self.flow.lost.update((variable.name, op.name) for variable in variables)

    def visit(self, op: tf.Operation) -> None:
        marks = [self.marks.get(tensor) for tensor in op.inputs]
        first = next(filter(None, marks), None)
        if op.type in _GATHERS and self._gathers_rows(op, marks[1]):
            return
        if first is None:
            if op.type == "LookupTableFindV2" and op.inputs[0].op.name in self._tables:
                self.marks[op.outputs[0]] = _Ids(op.inputs[0].op.name)
            elif op.type == "Bucketize" and op.name in self._tables:
                self.start(op)
        elif op.type == "IdentityN":
            self.marks.update((t, mark) for t, mark in zip(op.outputs, marks, strict=True) if mark)
        elif not (_drops_ids(op) or self._ids(op, marks) or self._spans(op, marks)):
            table = first[0].table if isinstance(first, tuple) else first.table
            # What lies beside the ids does not depend on them, but the next layer does.
            variables = [] if op.type in _JOINS else self._nearest_variables(op.inputs)
            self.flow.lost.update((variable.name, table) for variable in variables)
            self.marks.update(dict.fromkeys(() if variables else op.outputs, _Lost(table)))

    def _gathers_rows(self, op: tf.Operation, mark: _Mark | None) -> bool:
        variable = _variable_of(op.inputs[0])
        is_on_rows = op.type != "GatherV2" or tf.get_static_value(op.inputs[2]) == 0
        if variable is None or not is_on_rows or not isinstance(mark, _Ids | None):
            return False
        self.flow.rows[variable.name].append(mark.table if mark else None)
        if not mark and any(_HASHES.fullmatch(o.type) for o in value_ancestors(op.inputs[1])):
            self.flow.hashed.add(variable.name)
        return True

    def _ids(self, op: tf.Operation, marks: list[_Mark | None]) -> bool:
        """Handle an op that passes ids on or encodes them. Return whether it is one."""
        source, other = MOVES.get(op.type) or _ENCODINGS.get(op.type, (0, 0))
        if op.type in SELECTS:
            # The other branch is the id of the mask or of OOV, or counts a negative id backwards.
            branches = {mark for mark in marks[1:] if mark}
            if op.inputs[0].op.type == "Less" and isinstance(marks[2], _Ids):
                branches = {marks[2]}
            mark = branches.pop() if len(branches) == 1 else None
        elif op.type in _JOINS:
            parts = set(marks[: len(marks) - (op.type == "ConcatV2")])
            mark = parts.pop() if len(parts) == 1 else None
        else:
            mark = marks[source]
        if not isinstance(mark, _Ids):
            return False
        if op.type in _ENCODINGS:
            is_last = op.type != "OneHot" or op.get_attr("axis") in (-1, op.inputs[0].shape.rank)
            width = tf.get_static_value(op.inputs[other]) or _width(op.outputs[0])
            if is_last and width:
                self.marks[op.outputs[0]] = (Span(mark.table, 0, int(width)),)
        elif op.type in (*MOVES, *_JOINS, *SELECTS):
            self.marks[op.outputs[other]] = mark
        elif op.type in ("SplitV", "Unpack"):
            self.marks.update(dict.fromkeys(op.outputs, mark))
        return any(tensor in self.marks for tensor in op.outputs)

    def _spans(self, op: tf.Operation, marks: list[_Mark | None]) -> bool:
        """Handle an op on an encoding. Return whether it is one whose effect is known."""
        found = [mark for mark in marks if isinstance(mark, tuple)]
        if len(found) < len(list(filter(None, marks))):
            return False
        spans, width = found[0], _width(op.inputs[marks.index(found[0])])
        if op.type == "ConcatV2" and _is_last_axis(op.inputs[-1], op.inputs[0]):
            spans, start = (), 0
            for tensor, mark in zip(op.inputs[:-1], marks, strict=False):
                if (width := _width(tensor)) is None:
                    return False
                own = mark if isinstance(mark, tuple) else ()
                spans += tuple(replace(span, start=span.start + start) for span in own)
                start += width
        elif op.type in op_types.MATMULS:
            names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
            kernel = _variable_of(op.inputs[1])
            if kernel is None or op.get_attr(names[0]):
                return False
            self.flow.spans[kernel.name].append((-1 if op.get_attr(names[1]) else -2, spans))
            return True
        elif op.type in op_types.AVERAGES | {"Any", "Max", "Min"}:
            if _is_last_axis(op.inputs[1], op.inputs[0]):
                return True  # the order of the places does not matter
        elif op.type in op_types.RESHAPES:
            if _width(op.outputs[0]) != width:
                return False
        elif op.type in op_types.ELEMENTWISE or op_types.is_write(op.type):
            variables = [
                v for v in self._nearest_variables(op.inputs) if _shape(v).num_elements() > 1
            ]
            if len(set(found)) > 1 or any(_shape(v).num_elements() != width for v in variables):
                return False
            for variable in variables:  # such as batch norm's
                self.flow.spans[variable.name].append(
                    (_shape(variable).as_list().index(width), spans)
                )
        else:
            return False
        self.marks.update(dict.fromkeys(op.outputs, spans))
        return True

    def _nearest_variables(self, tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        """The float variables behind the unmarked tensors, as far back as one layer's weights."""

        def follow(op: tf.Operation) -> Iterable[tf.Tensor]:
            is_layer = op.type in op_types.MATMULS | _GATHERS or op.type.startswith("Conv")
            if is_layer and (weights := list(filter(_variable_of, op.inputs))):
                return weights
            return () if op.type in op_types.SHAPE_READERS else unmarked(op.inputs)

        def unmarked(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
            return [tensor for tensor in tensors if tensor not in self.marks]

        found = ancestors(unmarked(tensors), follow=follow)
        variables = (op for op in found if op.type in op_types.VARIABLES)
        return [op for op in variables if op.get_attr("dtype").is_floating]


def _drops_ids(op: tf.Operation) -> bool:
    """Whether it reads only a shape, or compares ids with one number, as a mask or a check does."""
    if op.type in op_types.COMPARISONS:
        return op.inputs[0].dtype.is_integer and op.inputs[1].shape.num_elements() == 1
    return op.type in op_types.SHAPE_READERS


def _variable_of(tensor: tf.Tensor) -> tf.Operation | None:
    while tensor.op.type in _READS:
        tensor = tensor.op.inputs[0]
    return tensor.op if tensor.op.type in op_types.VARIABLES else None


def _shape(variable: tf.Operation) -> tf.TensorShape:
    return tf.TensorShape(variable.get_attr("shape"))


def _width(tensor: tf.Tensor) -> int | None:
    return tensor.shape.as_list()[-1] if tensor.shape.rank else None


def _is_last_axis(axes: tf.Tensor, tensor: tf.Tensor) -> bool:
    known = tf.get_static_value(axes)
    return known is not None and bool({-1, (tensor.shape.rank or 0) - 1} & set(known.flat))
