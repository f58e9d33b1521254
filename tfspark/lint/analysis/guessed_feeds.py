"""Guesses, from a graph alone, which tensors hold the records.

They are the placeholders and the outputs of dataset iterators. A graph with neither has its data in
constants.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.feeds import Feeds, placeholders
from tfspark.graph.symbolic.nodes import Graph, Node, Shape
from tfspark.graph.symbolic.schedule import needed_by
from tfspark.graph.symbolic.tf_shapes import const_spec, placeholder_spec
from tfspark.graph.symbolic.values import Spec, element_count, known

Readers = Mapping[Node, list[tuple[Node, int]]]  # each op that reads a node, and at which input

_GATHERS = {"Gather", "GatherV2", "ResourceGather"}
_WEIGHTED = kinds.MATMULS | {"BiasAdd", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_TAKE_IDS_FIRST = kinds.REARRANGEMENTS | kinds.COMPARISONS | {"OneHot"}


def guess_feeds(graph: Graph) -> Feeds:
    """Returns the feeds of a graph, taking every placeholder as fed."""
    specs = {node: placeholder_spec(node) for node in placeholders(graph)}
    if not any(spec.shape != () for spec in specs.values()):
        return Feeds(constant_data(graph), {}, guessed=True)
    likely = _likely_shapes(graph, specs)
    specs |= {node: specs[node]._replace(shape=shape) for node, shape in likely.items()}
    leading = Counter(spec.shape[0] for spec in specs.values() if spec.shape)
    rows = None if None in leading or not leading else leading.most_common(1)[0][0]
    inputs = {n: s for n, s in specs.items() if s.shape is None or s.shape[:1] == (rows,)}
    scalars = {node: specs[node] for node in likely if node not in inputs}
    return Feeds(inputs, scalars, guessed=True, assumed=frozenset(likely))


def fixed_batch_feeds(graph: Graph, feeds: Feeds) -> Feeds | None:
    """Returns the other reading of a graph in which only some placeholders lead with ``None``.

    There the fixed size that most of the rest share is the batch size, and the open placeholders
    have their own row counts. The rest must be no fewer than the open ones that are no vectors.
    """
    specs = {n: placeholder_spec(n) for n in placeholders(graph) if n not in feeds.inputs}
    leading = Counter(spec.shape[0] for spec in specs.values() if spec.shape)
    rows, count = leading.most_common(1)[0] if leading else (None, 0)
    tables = sum(spec.shape != (None,) for spec in feeds.inputs.values())
    if feeds.fixed_rows or not feeds.inputs or count < max(tables, 1):
        return None
    batch = {node: spec for node, spec in specs.items() if spec.shape and spec.shape[0] == rows}
    return replace(feeds, inputs=batch | dict(feeds.inputs)).with_own_rows(feeds.inputs)


def record_size(spec: Spec) -> int:
    return math.prod(filter(None, (spec.shape or ())[1:]))


def _readers(graph: Graph) -> Readers:
    readers: dict[Node, list[tuple[Node, int]]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        for position, (source, _) in enumerate(node.inputs):
            readers[source].append((node, position))
    return readers


def _likely_shapes(graph: Graph, specs: Mapping[Node, Spec]) -> dict[Node, Shape]:
    """Returns a shape for each placeholder that declares none, if the way it is used gives one."""
    shapeless = [node for node, spec in specs.items() if spec.shape is None]
    readers = _readers(graph) if shapeless else {}
    likely: dict[Node, Shape] = {}
    for node in shapeless:
        demanded = (_demanded_shape(reader) for reader, at in readers[node] if at == 0)
        looked_up = (_ids_shape(reader, readers) for reader, at in readers[node] if at == 1)
        if shape := next(filter(None, chain(demanded, looked_up)), None):
            likely[node] = shape
    shaped = {node for node, spec in specs.items() if spec.shape} | likely.keys()
    scalars = (n for n in shapeless if n not in likely and _is_setting(n, shaped, readers))
    return likely | dict.fromkeys(scalars, ())


def _demanded_shape(reader: Node) -> Shape:
    """Returns the shape that a first layer, or a reshape into records, needs of its input."""
    if reader.type == "Reshape":
        record = _record_shape(reader)
        return (None, element_count(tuple(record))) if record and len(record) > 1 else None
    if reader.type not in _WEIGHTED or any(reader.attr(f"transpose_{side}") for side in "ab"):
        return None
    kernel = _weight_shape(*reader.inputs[1])
    if reader.type in kinds.MATMULS and len(kernel) == 2:
        return (None, kernel[0])
    is_image = len(kernel) == 4 and reader.attr("data_format") == "NHWC"
    return (None, None, None, kernel[2]) if is_image else None


def _ids_shape(lookup: Node, readers: Readers) -> Shape:
    """Returns the shape of the ids whose embeddings are then reshaped into records."""
    width = known(_weight_shape(*lookup.inputs[0])[1:]) if lookup.type in _GATHERS else None
    while len(readers[lookup]) == 1 and readers[lookup][0][0].type in ("Identity", "Reshape"):
        lookup = readers[lookup][0][0]
        if width and lookup.type == "Reshape" and (record := _record_shape(lookup)):
            ids, rest = divmod(math.prod(record), math.prod(width))
            return (None, ids) if ids > 1 and not rest else None
    return None


def _record_shape(reshape: Node) -> list[int] | None:
    target = reshape.inputs[1][0]
    sizes = const_spec(target).const if target.type == "Const" else reshape.declared_shape(0)
    return known(None if size == -1 else size for size in (sizes or ())[1:])


def _weight_shape(source: Node, index: int) -> tuple[int | None, ...]:
    while source.type in ("Identity", "ReadVariableOp"):  # a stored graph has no static shapes
        source, index = source.inputs[0]
    is_variable = source.type in kinds.VARIABLES
    return (source.attr("shape") if is_variable else source.declared_shape(index)) or ()


def _is_setting(placeholder: Node, shaped: set[Node], readers: Readers) -> bool:
    """Returns whether a placeholder only scales, shifts or masks what comes from the records.

    A dropout rate, a temperature and a loss weight do. A label is subtracted from a prediction, or
    it multiplies a logarithm.
    """
    pending, met = [placeholder], False
    for node in pending:
        for reader, position in readers[node]:
            others = [source for at, (source, _) in enumerate(reader.inputs) if at != position]
            if reader.type in kinds.SHAPE_READERS or reader.type == "Assert":
                continue
            if reader.type not in kinds.ELEMENTWISE:
                return False
            if shaped.isdisjoint(needed_by(others)):
                pending += [] if reader in pending else [reader]
            elif reader.type in kinds.DIFFERENCES or {"Log", "LogSoftmax"} & {
                o.type for o in others
            }:
                return False
            else:
                met = True
    return met


def constant_data(graph: Graph) -> dict[Node, Spec]:
    """Returns the constants that hold records: those with the number of rows that most have."""
    readers = _readers(graph)
    specs = {node: const_spec(node) for node in graph.nodes if node.type == "Const"}
    data = [
        (node, spec, spec.shape[0])
        for node, spec in specs.items()
        if spec.shape and any(_may_be_data(spec, *use) for use in readers[node])
    ]
    data.sort(key=lambda item: -(element_count(item[1].shape) or 0))  # the largest wins a tie
    rows = Counter(count for _, _, count in data).most_common(1)
    return {node: spec._replace(const=None) for node, spec, count in data if count == rows[0][0]}


def _may_be_data(spec: Spec, reader: Node, position: int) -> bool:
    """Returns False for weights, lookup tables, zero states, and the sizes and axes of ops."""
    if reader.type in _GATHERS:
        return position == 1
    if reader.type in kinds.CROSS_ENTROPIES:
        return True
    if (spec.dtype or "").startswith("int"):
        is_table = len(spec.shape or ()) > 1
        return position == 0 and (is_table or reader.type in _TAKE_IDS_FIRST)
    is_uniform = spec.const is not None and len(spec.const) > 1 and len(set(spec.const)) == 1
    return not is_uniform and (position == 0 or reader.type not in _WEIGHTED)
