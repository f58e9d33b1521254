"""The pass: it gives each worker its own rows of the large tables that the proof allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.compiler.large_tables import is_large
from tfspark.compiler.partitioner.spec import AllReduce
from tfspark.compiler.passes.split_tables import lookups
from tfspark.compiler.passes.split_tables.branches import inline_branches
from tfspark.compiler.passes.split_tables.duplicates import squares_to_feed
from tfspark.compiler.passes.split_tables.proof import (
    COMBINED,
    COPIES,
    GATHERS,
    SPARSE_PRODUCT,
    SPARSE_SEGMENTS,
    Prover,
    Table,
    data_inputs,
    flag,
)
from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import GradientSpec
from tfspark.compiler.table_specs import ShardSpec, SplitTables
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.node_index import ANY_SHAPE, NodeIndex, reachable
from tfspark.graph.op_types import is_write

# Splitting costs each step three more collectives. For fewer elements, it saves less than that.
_LEAST_TOTAL = 1 << 20


def split_tables(
    program: Program, validated: Iterable[str], shape_of: Callable[[str], tf.TensorShape]
) -> Program:
    """The ``validated`` tensors are those that workers fetch from the program's ``others``.

    A variable that is left as it is stays replicated, which is always right.
    """
    looked_up = _looked_up(program.graph)
    sizes = {
        name: math.prod(spec.shape)
        for name, spec in program.variables.items()
        if name in looked_up and tf.as_dtype(spec.dtype).is_floating and is_large(spec)
    }
    if sum(sizes.values()) >= _LEAST_TOTAL:
        splitter = _Splitter(program.copy(), set(validated), shape_of, sizes.keys())
        tables = splitter.choose()
        if sum(sizes[each.variables[0]] for each in tables) >= _LEAST_TOTAL:
            return splitter.split(tables)
    return program


def _looked_up(graph: NodeIndex) -> set[str]:
    """The nodes that a lookup takes its table from, and those that they copy."""
    tables = (
        node.input[3 if node.op == SPARSE_PRODUCT else 0]
        for node in graph.graph_def.node
        if node.op in GATHERS or node.op in SPARSE_SEGMENTS or node.op == SPARSE_PRODUCT
    )
    return reachable(
        tables, lambda name: graph.sources(name)[:1] if graph[name].op in COPIES else ()
    )


class _Splitter:
    """Works on one graph, which has the program and the others."""

    def __init__(
        self,
        program: Program,
        validated: Set[str],
        shape_of: Callable[[str], tf.TensorShape],
        candidates: Set[str],
    ) -> None:
        self._program, self._graph, self._candidates = program, program.graph, candidates
        self._gradients = [g for each in program.gradient_exchanges for g in each.gradients]
        updates = self._graph.descendants(each.feed for each in self._gradients)
        has_branches = inline_branches(self._graph, candidates, updates)
        others = program.others
        self._others = {node.name for node in others.node if node.name not in self._graph}
        stored = program.variables.values()
        loading = {node_name(name) for s in stored for name in (s.read, s.feed, s.assign)}
        self._loading = [node for node in others.node if node.name in loading]
        self._graph.extend(node for node in others.node if node.name in self._others - loading)
        self._shape_of = _inferred(self._graph) if has_branches else shape_of
        fetched = {*validated, *program.figures, *local_results(program.exchanges)}
        fetched |= {each.fetch_ids for each in self._gradients if each.fetch_ids}
        self._prover = Prover(self._graph, program.variables, self._shape_of, fetched)
        self._editor = GraphEditor("tfspark_tables")
        self._marks = dict(program.marks)

    def choose(self) -> list[Table]:
        """A run's lookups share two calls, so none may wait for another, or for an update."""
        graph, tables = self._graph, []
        for name in self._candidates:
            own = [each for each in self._gradients if each.variable == name]
            has_rows = all(each.fetch_ids or self._sparse_product(each) for each in own)
            table = self._prover.prove(name, own) if has_rows else None
            if table and self._can_combine(table):
                tables.append(table)
        first = graph.ancestors(local_results(self._program.exchanges[:1]))
        tables = [t for t in tables if not any(is_write(graph[n].op) for n in first & set(t.nodes))]
        writes = (name for each in tables for name in each.nodes if is_write(graph[name].op))
        updated = graph.descendants([*writes, *(each.feed for each in self._gradients)])
        later = graph.descendants(name for each in tables for name in each.lookups)
        return [
            table
            for table in tables
            if not updated.intersection(table.lookups)
            and not any(node_name(lookups.ids_of(graph[name])) in later for name in table.lookups)
        ]

    def _can_combine(self, table: Table) -> bool:
        """No collective can be in a branch, and validation has only those of the lookups."""
        switches = [name for name in table.nodes if self._graph[name].op == "Switch"]
        inside = self._graph.descendants(switches, controls=False) if switches else set()
        is_outside = inside.isdisjoint([*table.reductions, *table.shapes])
        return is_outside and self._others.isdisjoint(table.reductions)

    def split(self, tables: Sequence[Table]) -> Program:
        program, graph, routed = self._program, self._graph, dict[str, GradientSpec]()
        shards = [shard for n, table in enumerate(tables) for shard in self._shards(n, table)]
        loaders = {name for s in shards for name in graph.ancestors([s.read, s.write, s.allocate])}
        with self._editor.building():
            for number, table in enumerate(tables):
                routed |= {k: replace(g, table=number) for k, g in self._edit_update(table).items()}
            served = [(n, name) for n, table in enumerate(tables) for name in table.lookups]
            weights = tuple(program.variables[table.variables[0]] for table in tables)
            training, validation = (
                lookups.serve(graph, self._editor, scope, weights, own, self._shape_of)
                for scope, own in [
                    ("tfspark_rows", [each for each in served if each[1] not in self._others]),
                    ("tfspark_validation_rows", [e for e in served if e[1] in self._others]),
                ]
            )
        graph.extend(self._editor.nodes())
        _drop_unused_reads(graph, tables)
        exchanges = [
            replace(each, gradients=tuple(routed.get(g.feed, g) for g in each.gradients))
            for each in program.gradient_exchanges
        ]
        if training is not None:
            self._put_first(training.request, training.deliver, exchanges[0].gradients)
        added = graph.ancestors(validation.nodes if validation else []) | loaders
        moved = {name for name in self._others | added if name in graph}
        rest = tf.GraphDef(node=[node for node in graph.graph_def.node if node.name in moved])
        rest.node.extend(node for node in self._loading if node.name not in moved)
        own = [node.name for node in graph.graph_def.node if node.name not in moved]
        graph.keep(graph.ancestors([*own, *program.variables.keys() & moved]))
        names = {each.name for each in weights}
        elementwise = [each for each in program.elementwise if each.weight not in names]
        program = replace(program, exchanges=exchanges, marks=self._marks, elementwise=elementwise)
        split = SplitTables(weights, tuple(shards), training, validation)
        return replace(program, others=rest, split=split)

    def _put_first(self, request: str, deliver: str, gradients: Sequence[GradientSpec]) -> None:
        """Order the collectives: those that the ids need, the lookups, and all the others."""
        graph = self._graph
        earlier = graph.ancestors([request])
        for mark in (name for name in self._marks if node_name(name) not in earlier):
            inputs = [graph[mark].input[0], f"^{deliver}"]
            after = graph.add(f"{node_name(mark)}/later", "Identity", inputs, T=graph.dtype(mark))
            graph[mark].input[0] = after.name
        for gradient in gradients:
            graph.wait(gradient.fetch, [deliver])

    def _shards(self, number: int, table: Table) -> Iterable[ShardSpec]:
        """Let each variable have any number of rows, and add the ops that load and save them."""
        graph = self._graph
        writes = [graph[name] for name in table.nodes if is_write(graph[name].op)]
        is_whole = any("Scatter" not in n.op and "SparseApply" not in n.op for n in writes)
        for name in table.variables:
            whole, scope = self._program.variables[name], f"{name}/tfspark_shard"
            dtype, is_resource = tf.as_dtype(whole.dtype), graph[name].op == "VarHandleOp"
            _open_rows(graph[name])
            ids = graph.add(f"{scope}/ids", "Placeholder", dtype=tf.int64).name
            feed = graph.add(f"{scope}/feed", "Placeholder", dtype=dtype).name
            types = {"dtype" if is_resource else "T": dtype, "Tindices": tf.int64}
            op = "ResourceScatterUpdate" if is_resource else "ScatterUpdate"
            write = graph.add(f"{scope}/write", op, [name, ids, feed], **types).name
            if is_resource:  # or each later read would copy the variable
                write = graph.add(f"{write}/done", "DisableCopyOnRead", [name, f"^{write}"]).name
            rows = graph.add(f"{scope}/rows", "Tile", [feed, ids], T=dtype, Tmultiples=tf.int64)
            yield ShardSpec(
                whole,
                number,
                ids=f"{ids}:0",
                read=lookups.add_gather(graph, f"{scope}/read", name, ids),
                feed=f"{feed}:0",
                write=write,
                allocate=graph.add_assign(f"{scope}/allocate", name, rows.name),
                is_trained=any(each.variable == name for each in self._gradients),
                is_updated_whole=is_whole,
            )

    def _edit_update(self, table: Table) -> dict[str, GradientSpec]:
        """Make the update work on a worker's rows. Return the new gradients, by their old feeds."""
        graph, editor, weight = self._graph, self._editor, table.variables[0]
        is_resource = graph[weight].op == "VarHandleOp"
        shape_of = tf.raw_ops.VariableShape if is_resource else tf.shape
        rows = shape_of(input=editor.tensor(weight, graph.dtype(weight)), out_type=tf.int64)[0]
        gradients = {
            each.feed: self._summed(table, each) if each.fetch_ids else self._as_rows(each, rows)
            for each in self._gradients
            if each.variable == weight
        }
        for name, index in table.sized:
            source = graph[name].input[index]
            if graph[name].op == "UnsortedSegmentSum":
                own = tf.cast(rows, graph.dtype(source))
            else:
                dims, value = (editor.tensor(n, graph.dtype(n)) for n in data_inputs(graph[source]))
                own = tf.fill(tf.concat([[rows], tf.cast(dims, tf.int64)[1:]], 0), value)
            graph[name].input[index] = own.name
        for name, shape in table.shapes.items():
            lookups.replace_node(graph, name, tf.constant(shape, graph.dtype(name)).name)
        for name in table.reductions:
            self._combine(name)
        for name in table.nodes:
            graph[name].attr.pop("_output_shapes", None)
        return gradients

    def _combine(self, name: str) -> None:
        """Follow a reduction over a worker's rows by one over the workers."""
        graph, node, dtype = self._graph, self._graph[name], self._graph.dtype(name)
        op, collective = node.op, AllReduce(COMBINED[node.op], is_always=True)
        own = graph.add(f"{name}/own_rows", op.replace("Mean", "Sum"), node.input, **node.attr)
        total = graph.add(f"{name}/all_rows", "Identity", [own.name], T=dtype).name
        self._marks[total] = collective
        if op == "Mean":
            shape, axes = self._shape_of(data_inputs(node)[0]), self._prover.integers(node.input[1])
            count = math.prod(shape[axis] for axis in axes or ())
            total = (self._editor.tensor(total, dtype) / count).name
        graph.add(name, "Identity", [total], T=dtype)

    def _summed(self, table: Table, gradient: GradientSpec) -> GradientSpec:
        """Send each id once, if the update allows it."""
        graph, editor, dtype = self._graph, self._editor, self._graph.dtype(gradient.fetch)
        squares = None if gradient.sums_duplicates else squares_to_feed(graph, table, gradient)
        if squares is None or gradient.fetch_ids is None:
            return gradient
        values, feed = editor.tensor(gradient.fetch, dtype), gradient.feed
        ids, group = tf.unique(editor.tensor(gradient.fetch_ids, tf.int64))
        sums = tf.unsorted_segment_sum(values, group, tf.size(ids))
        if squares:
            sums = tf.stack(
                [sums, tf.unsorted_segment_sum(values * values, group, tf.size(ids))], 1
            )
            both = tf.placeholder(dtype, [None, 2, *gradient.shape[1:]])
            total, of_squares = tf.unstack(both, axis=1)
            lookups.replace_node(graph, feed, total.name)
            for name in squares:
                lookups.replace_node(graph, name, tf.cast(of_squares, graph.dtype(name)).name)
            feed = both.name
        return replace(
            gradient, fetch=sums.name, fetch_ids=ids.name, feed=feed, has_squares=bool(squares)
        )

    def _sparse_product(self, gradient: GradientSpec) -> tf.NodeDef | None:
        """The op that makes a dense gradient for a layer that takes a sparse tensor."""
        node = self._graph[gradient.fetch]
        while node.op in COPIES and node.name not in self._marks and not gradient.is_half:
            node = self._graph[node.input[0]]
        is_product = node.op == SPARSE_PRODUCT and flag(node, "adjoint_a")
        return node if is_product and not flag(node, "adjoint_b") else None

    def _as_rows(self, gradient: GradientSpec, rows: tf.Tensor) -> GradientSpec:
        """Send only the rows of such a gradient that are not zero. The owner fills in the rest."""
        graph, product = self._graph, self._sparse_product(gradient)
        assert product is not None
        indices, values, _, by_record = (
            self._editor.tensor(name, graph.dtype(name), rank)
            for name, rank in zip(data_inputs(product), (2, 1, 1, 2), strict=True)
        )
        dtype, (ids, group) = graph.dtype(gradient.fetch), tf.unique(indices[:, 1])
        terms = tf.cast(values[:, None] * tf.gather(by_record, indices[:, 0]), dtype)
        sums = tf.unsorted_segment_sum(terms, group, tf.size(ids))
        feed = tf.placeholder(dtype, [None, *gradient.shape[1:]])
        feed_ids = tf.placeholder(tf.int64, [None])
        dense = tf.unsorted_segment_sum(feed, feed_ids, rows)
        lookups.replace_node(graph, gradient.feed, dense.name)
        names = {
            "fetch": sums,
            "fetch_ids": tf.cast(ids, tf.int64),
            "feed": feed,
            "feed_ids": feed_ids,
        }
        return replace(gradient, sums_duplicates=True, **{k: t.name for k, t in names.items()})


def _inferred(graph: NodeIndex) -> Callable[[str], tf.TensorShape]:
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph.graph_def, name="")
    return lambda name: imported.get_tensor_by_name(name).shape


def _open_rows(variable: tf.NodeDef) -> None:
    variable.attr["shape"].CopyFrom(ANY_SHAPE)
    for name in ("_output_shapes", "_handle_dtypes", "_handle_shapes"):
        variable.attr.pop(name, None)


def _drop_unused_reads(graph: NodeIndex, tables: Sequence[Table]) -> None:
    """The lookups no longer need them. Other nodes may wait for them, so they stay as NoOps."""
    users = graph.users(controls=False)
    for table, name in ((each, name) for each in tables for name in reversed(each.nodes)):
        is_read = graph[name].op in COPIES and table.kinds[f"{name}:0"].casts is not None
        if is_read and all(graph[user].op == "NoOp" for user in users[name]):
            graph.add(name, "NoOp", [f"^{source}" for source in graph.sources(name)])
