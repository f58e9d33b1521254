"""Proves that a variable is only looked up, and that its update works on any set of its rows.

The proof reads ops, and not the optimizer's name, so it holds for any optimizer that passes it.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.step_spec import GradientSpec
from tfspark.graph import op_types
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import NodeIndex, reachable, tensor_name
from tfspark.graph.variable_specs import VariableSpec

ROWS = "rows"  # the first axis of the table; any other axis is named after the ids along it
COPIES = frozenset({"Cast", "DeepCopy", "Identity", "ReadVariableOp", "Snapshot", "StopGradient"})
GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"})
SPARSE_PRODUCT = "SparseTensorDenseMatMul"
SPARSE_SEGMENTS = frozenset(f"SparseSegment{each}" for each in ("Mean", "SqrtN", "Sum"))
#: For each reduction, the one that combines the workers' results.
COMBINED = {"L2Loss": "Sum", "Mean": "Sum"} | {op: op for op in ("All", "Any", "Max", "Min", "Sum")}

_FORWARDERS = ("Identity", "Switch")
_KINDS = ("", "Resource")
_KERNELS = (*op_types.OPTIMIZER_KERNELS, "ProximalAdagrad", "ProximalGradientDescent")
_ELEMENTWISE = {
    *op_types.ELEMENTWISE - op_types.IDENTITIES - {"BiasAdd", "EnsureShape", "Merge"},
    *(*COPIES, "CheckNumerics", "DisableCopyOnRead", "OnesLike", "ZerosLike"),
    *(f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")),
    *(f"{kind}Apply{kernel}" for kernel in _KERNELS for kind in _KINDS),
}
_ROW_WRITES = {
    *(f"{kind}SparseApply{kernel}" for kernel in _KERNELS for kind in _KINDS),
    *(f"{k}Scatter{how}" for how in ("Add", "Max", "Min", "Mul", "Sub", "Update") for k in _KINDS),
}


class Role(Enum):
    VALUES = auto()  # a variable's handle counts as its values
    IDS = auto()  # numbers of rows
    PLACES = auto()  # those numbers as a column
    GROUPS = auto()  # places on the axis ``target``
    SHAPE = auto()
    LENGTH = auto()


class Kind(NamedTuple):
    """A tensor of which each worker has the part that belongs to its rows."""

    role: Role
    axis: str
    target: str = ""
    casts: int | None = None  # for the weight itself, how often it has been cast


@dataclass
class Table:
    """What the proof found. Nodes are listed in an order in which they can run."""

    variables: list[str]  # the weight's node, and then those of its slots
    rows: int
    kinds: dict[str, Kind] = field(default_factory=dict)  # by tensor
    nodes: list[str] = field(default_factory=list)  # that work on a worker's own rows
    lookups: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # readers of a whole shape
    reductions: list[str] = field(default_factory=list)  # over all the rows
    sized: list[tuple[str, int]] = field(default_factory=list)  # inputs with the number of rows

    def writes(self, graph: NodeIndex) -> list[str]:
        return [name for name in self.nodes if op_types.is_write(graph[name].op)]

    def is_updated_whole(self, graph: NodeIndex) -> bool:
        return any(graph[name].op not in _ROW_WRITES for name in self.writes(graph))


class _Unproved(Exception):
    """``outside`` has the tensors that stand in the way, unless they come from slots."""

    def __init__(self, outside: Iterable[str] = ()) -> None:
        self.outside = list(outside)


class Prover:
    """``shape_of`` gives a tensor's static shape. The ``fetched`` tensors must stay whole."""

    def __init__(
        self,
        graph: NodeIndex,
        variables: Mapping[str, VariableSpec],
        shape_of: Callable[[str], tf.TensorShape],
        fetched: Set[str],
    ) -> None:
        self._graph, self._variables, self._shape_of = graph, variables, shape_of
        self._fetched, self._users = fetched, graph.users(controls=False)
        self._places = _in_running_order(graph)

    def prove(self, weight: str, gradients: Sequence[GradientSpec]) -> Table | None:
        """Return None if the variable must stay replicated."""
        variables, self._rows = [weight], (rows := self._variables[weight].shape[0])
        while True:
            try:
                return self._walk(variables, gradients)
            except _Unproved as obstacle:
                sources = reachable(obstacle.outside, self._unless_small) & self._variables.keys()
                slots = {name for name in sources if self._variables[name].shape[:1] == (rows,)}
                if not slots.difference(variables):
                    return None
                variables = [*variables, *sorted(slots.difference(variables))]

    def _unless_small(self, name: str) -> list[str]:
        return [node_name(each) for each in data_inputs(self._graph[name]) if self._rank(each) != 0]

    def _walk(self, variables: list[str], gradients: Sequence[GradientSpec]) -> Table:
        self._table = table = Table(variables, self._rows)
        table.kinds |= {f"{name}:0": Kind(Role.VALUES, ROWS) for name in variables}
        table.kinds[f"{variables[0]}:0"] = Kind(Role.VALUES, ROWS, casts=0)
        for each in gradients:
            table.kinds[each.feed] = Kind(Role.VALUES, each.feed_ids or ROWS)
            table.kinds |= {each.feed_ids: Kind(Role.IDS, each.feed_ids)} if each.feed_ids else {}
        seen = {user for name in table.kinds for user in self._users[node_name(name)]}
        waiting = sorted((self._places[name], name) for name in seen)
        while waiting:
            name = heapq.heappop(waiting)[1]
            if (outputs := self._outputs(self._graph[name])) is None:
                continue
            table.nodes.append(name)
            table.kinds |= {f"{name}:{number}": kind for number, kind in enumerate(outputs)}
            for user in set(self._users[name]) - seen:
                seen.add(user)
                heapq.heappush(waiting, (self._places[user], user))
        if not table.lookups or self._fetched & table.kinds.keys():
            raise _Unproved
        return table

    def _outputs(self, node: tf.NodeDef) -> list[Kind] | None:
        """None says that every worker will get the result of one process."""
        op, inputs = node.op, data_inputs(node)
        first, *others = kinds = list(map(self._table.kinds.get, inputs))
        if self._is_lookup(node, kinds):
            self._table.lookups.append(node.name)
            return None
        if op in _ROW_WRITES:
            return self._row_write(inputs, kinds)
        if op in _ELEMENTWISE and all(each is None or each.role == Role.VALUES for each in kinds):
            return [self._elementwise(node, inputs, kinds)]
        if op == "TensorScatterUpdate" and first is None and self._is_filled(inputs[0]):
            places, values = others
            if places and places.role == Role.PLACES and values == Kind(Role.VALUES, places.axis):
                self._table.sized.append((node.name, 0))
                return [Kind(Role.VALUES, ROWS)]
        if first is None:
            raise _Unproved(inputs[:1])
        if op == "Switch" and not any(others):
            return [first._replace(casts=None)] * 2
        if first.role == Role.VALUES and not any(others):
            return self._of_values(node, inputs, first)
        match op, first, others:
            case "Cast" | "DeepCopy" | "Identity", _, _ if self._graph.dtype(node.name).is_integer:
                return [first]
            case "Unique", Kind(Role.IDS, axis), _:
                return [Kind(Role.IDS, node.name), Kind(Role.GROUPS, axis, node.name)]
            case "Shape" | "Size", Kind(Role.IDS, axis), _:
                return [Kind(Role.SHAPE if op == "Shape" else Role.LENGTH, axis)]
            case "ExpandDims", Kind(Role.IDS, axis), _ if self.integers(inputs[1]) == [1]:
                return [Kind(Role.PLACES, axis)]
            case "StridedSlice", Kind(Role.SHAPE, axis), _ if self._takes_first(node, inputs):
                return [Kind(Role.LENGTH, axis)]
            case _, Kind(Role.VALUES, "rows"), [Kind(Role.IDS, axis), *_] if self._gathers(node):
                return [Kind(Role.VALUES, axis)]
            case "UnsortedSegmentSum", Kind(Role.VALUES, axis), [Kind() as ids, count]:
                if ids == Kind(Role.IDS, axis) and self.integers(inputs[2]) == [self._rows]:
                    self._table.sized.append((node.name, 2))
                    return [Kind(Role.VALUES, ROWS)]
                if ids[:2] == (Role.GROUPS, axis) and count == Kind(Role.LENGTH, ids.target):
                    return [Kind(Role.VALUES, ids.target)]
        raise _Unproved

    def _is_lookup(self, node: tf.NodeDef, kinds: Sequence[Kind | None]) -> bool:
        table = kinds[3 if node.op == SPARSE_PRODUCT else 0]
        if table is None or table.casts not in (0, 1) or sum(map(bool, kinds)) > 1:
            return False
        if node.op == SPARSE_PRODUCT:
            return not (flag(node, "adjoint_a") or flag(node, "adjoint_b"))
        return node.op in SPARSE_SEGMENTS or self._gathers(node)

    def _gathers(self, node: tf.NodeDef) -> bool:
        if node.op not in GATHERS or flag(node, "batch_dims"):
            return False
        return node.op != "GatherV2" or self.integers(node.input[2]) == [0]

    def _elementwise(
        self, node: tf.NodeDef, inputs: Sequence[str], kinds: Sequence[Kind | None]
    ) -> Kind:
        own = {name: kind for name, kind in zip(inputs, kinds, strict=True) if kind}
        first, ranks = next(iter(own.values())), set(map(self._rank, own))
        if len(inputs) == 1:
            is_weight = first.casts is not None and node.op in COPIES
            return first._replace(casts=first.casts + (node.op == "Cast") if is_weight else None)
        rank = ranks.pop()
        if not rank or ranks or any(kind.axis != first.axis for kind in own.values()):
            raise _Unproved
        for index, name in enumerate(inputs):
            if name in own or self._is_for_any_row(name, rank if node.op != "Select" else 1):
                continue
            if not (first.axis == ROWS and self._is_filled(name) and self._rank(name) == rank):
                raise _Unproved([name])
            self._table.sized.append((node.name, index))
        if op_types.is_write(node.op) and inputs[0] not in own:
            raise _Unproved
        return Kind(Role.VALUES, first.axis)

    def _is_for_any_row(self, name: str, rank: int) -> bool:
        """Whether the tensor is broadcast along the first axis of one with this rank."""
        own = self._rank(name)
        if own is None or self._graph.dtype(name) == tf.resource:
            return False
        return own < rank or (own == rank and self._shape_of(name)[0] == 1)

    def _row_write(self, inputs: Sequence[str], kinds: Sequence[Kind | None]) -> list[Kind]:
        ids = next((each for each in kinds if each and each.role == Role.IDS), None)
        for name, kind in zip(inputs, kinds, strict=True):
            if kind is None and not self._is_for_any_row(name, 1):
                raise _Unproved([name])
            is_variable = self._graph.dtype(name) == tf.resource or self._is_reference(name)
            axis = ROWS if is_variable else ids and ids.axis
            if kind and (ids is None or (kind != ids and kind[:2] != (Role.VALUES, axis))):
                raise _Unproved
        if kinds[0] is None:
            raise _Unproved
        return [Kind(Role.VALUES, ROWS)]

    def _is_reference(self, name: str) -> bool:
        node = self._graph[name]
        return node.op in op_types.VARIABLES or op_types.is_write(node.op)

    def _of_values(self, node: tf.NodeDef, inputs: Sequence[str], kind: Kind) -> list[Kind] | None:
        """An op whose only tensor with rows is its first."""
        shape, same = self._shape(inputs[0]), [Kind(Role.VALUES, kind.axis)]
        if node.op in ("Shape", "VariableShape"):
            if kind.axis != ROWS:
                return [Kind(Role.SHAPE, kind.axis)]
            if shape.is_fully_defined():
                self._table.shapes[node.name] = tuple(shape.as_list())
                return None
        axes = [0] if node.op == "L2Loss" else self.integers(inputs[-1])
        if axes is None or not shape.rank:
            raise _Unproved
        if node.op == "ExpandDims" and axes[0] % (shape.rank + 1):
            return same
        if node.op in COMBINED and all(axis % shape.rank for axis in axes):
            return same
        if node.op in COMBINED and (node.op != "Mean" or shape.is_fully_defined()):
            self._table.reductions.append(node.name)
            return None
        raise _Unproved

    def _takes_first(self, node: tf.NodeDef, inputs: Sequence[str]) -> bool:
        return flag(node, "shrink_axis_mask") and self.integers(inputs[1]) == [0]

    def _is_filled(self, name: str) -> bool:
        """Whether the tensor is one number, repeated for each of the table's rows."""
        node = self._graph[name]
        return node.op == "Fill" and (self.integers(node.input[0]) or [])[:1] == [self._rows]

    def _shape(self, name: str) -> tf.TensorShape:
        """For a handle, that of its variable."""
        while self._graph[name].op in _FORWARDERS and self._graph.dtype(name) == tf.resource:
            name = self._graph[name].input[0]
        spec = self._variables.get(node_name(name))
        return tf.TensorShape(spec.shape) if spec else self._shape_of(tensor_name(name))

    def _rank(self, name: str) -> int | None:
        return self._shape(name).rank

    def integers(self, name: str) -> list[int] | None:
        """The elements of a constant."""
        node = self._graph[name]
        if node.op in _FORWARDERS:
            return self.integers(node.input[0])
        if not self._graph.dtype(name).is_integer:
            return None
        if node.op == "Cast":
            return self.integers(node.input[0])
        if node.op == "StridedSlice" and self._takes_first(node, node.input):
            return (self.integers(node.input[0]) or [])[:1] or None
        if node.name in self._table.shapes:
            return list(self._table.shapes[node.name])
        if node.op != "Const":
            return None
        return np.ravel(tf.make_ndarray(node.attr["value"].tensor)).tolist()


def data_inputs(node: tf.NodeDef) -> list[str]:
    return [tensor_name(name) for name in node.input if name[0] != "^"]


def flag(node: tf.NodeDef, name: str) -> bool:
    """Whether an attribute is true or not zero. Indexing would add it to the node."""
    value = node.attr.get(name)
    return value is not None and bool(value.b or value.i)


def _in_running_order(graph: NodeIndex) -> dict[str, int]:
    """Number the nodes so that each follows its inputs, but for the edges that close a loop."""
    places: dict[str, int] = {}
    seen, waiting = set(), [(node.name, False) for node in graph.graph_def.node]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            places[name] = len(places)
        elif name not in seen:
            seen.add(name)
            waiting += [(name, True), *((each, False) for each in graph.sources(name, False))]
    return places
