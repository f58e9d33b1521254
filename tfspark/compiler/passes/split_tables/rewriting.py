"""The pass: it gives each worker its own rows of the large tables that the proof allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import accumulate

import tensorflow.compat.v1 as tf

from tfspark.compiler.large_tables import is_large
from tfspark.compiler.passes.split_tables import lookups
from tfspark.compiler.passes.split_tables.branches import inline_branches
from tfspark.compiler.passes.split_tables.proof import (
    COPIES,
    GATHERS,
    SPARSE_PRODUCT,
    SPARSE_SEGMENTS,
    Prover,
    Table,
)
from tfspark.compiler.passes.split_tables.stacks import find_stacks
from tfspark.compiler.passes.split_tables.updates import UpdateEditor
from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import GradientSpec
from tfspark.compiler.table_specs import Place, ShardSpec, SplitTables
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.node_index import ANY_SHAPE, NodeIndex, reachable
from tfspark.graph.variable_specs import VariableSpec

# Splitting costs each step three more collectives. For fewer elements, it saves less than that.
_LEAST_TOTAL = 1 << 20


def split_tables(
    program: Program,
    validated: Iterable[str],
    shape_of: Callable[[str], tf.TensorShape],
    equal: Mapping[str, Hashable],
) -> Program:
    """The ``validated`` tensors are those that workers fetch from the program's ``others``.

    A variable that is left as it is stays replicated, which is always right. ``equal`` is as for
    ``find_stacks``.
    """
    looked_up = _looked_up(program.graph)
    sizes = {
        name: math.prod(spec.shape)
        for name, spec in program.variables.items()
        if name in looked_up and spec.shape and tf.as_dtype(spec.dtype).is_floating
    }
    if sum(sizes.values()) >= _LEAST_TOTAL:
        splitter = _Splitter(program.copy(), set(validated), shape_of, sizes.keys())
        stacks = splitter.choose(equal)
        if sum(sizes[each.variables[0]] for stack in stacks for each in stack) >= _LEAST_TOTAL:
            return splitter.split(stacks)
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
        self._updates = UpdateEditor(program, self._editor, self._shape_of, self._prover.integers)

    def choose(self, equal: Mapping[str, Hashable]) -> list[list[Table]]:
        """A run's lookups share two calls, so none may wait for another, or for an update."""
        graph, tables = self._graph, []
        first = graph.ancestors(local_results(self._program.exchanges[:1]))
        for name in filter(self._updates.has_rows, self._candidates):
            table = self._prover.prove(name, [g for g in self._gradients if g.variable == name])
            if table and self._can_combine(table) and first.isdisjoint(table.writes(graph)):
                tables.append(table)
        stacks = find_stacks(self._program, tables, equal)
        stacks = [stack for stack in stacks if is_large(self._whole(stack))]
        tables = [table for stack in stacks for table in stack]
        writes = (name for each in tables for name in each.writes(graph))
        updated = graph.descendants([*writes, *(each.feed for each in self._gradients)])
        later = graph.descendants(name for each in tables for name in each.lookups)

        def comes_first(table: Table) -> bool:
            ids = (node_name(lookups.ids_of(graph[name])) for name in table.lookups)
            return updated.isdisjoint(table.lookups) and later.isdisjoint(ids)

        return [kept for stack in stacks if (kept := list(filter(comes_first, stack)))]

    def _whole(self, stack: Sequence[Table]) -> VariableSpec:
        first = self._program.variables[stack[0].variables[0]]
        return replace(first, shape=(sum(each.rows for each in stack), *first.shape[1:]))

    def _can_combine(self, table: Table) -> bool:
        """No collective can be in a branch, and validation has only those of the lookups."""
        switches = [name for name in table.nodes if self._graph[name].op == "Switch"]
        inside = self._graph.descendants(switches, controls=False) if switches else set()
        is_outside = inside.isdisjoint([*table.reductions, *table.shapes])
        return is_outside and self._others.isdisjoint(table.reductions)

    def split(self, stacks: Sequence[Sequence[Table]]) -> Program:
        program, graph, routed = self._program, self._graph, dict[str, GradientSpec]()
        tables = [table for stack in stacks for table in stack]
        places = [
            Place(number, first, table.rows)
            for number, stack in enumerate(stacks)
            for table, first in zip(
                stack, accumulate((t.rows for t in stack), initial=0), strict=False
            )
        ]
        placed = list(zip(places, tables, strict=True))
        shards = [s for at, table in placed for s in self._shards(at, table, stacks[at.stack][0])]
        loaders = {name for s in shards for name in graph.ancestors([s.read, s.write, s.allocate])}
        wholes = tuple(map(self._whole, stacks))
        with self._editor.building():
            for number, stack in enumerate(stacks):
                edited = self._updates.edit(stack)
                routed |= {feed: replace(each, stack=number) for feed, each in edited.items()}
            served = [(at, name) for at, table in placed for name in table.lookups]
            training, validation = (
                lookups.serve(graph, self._editor, scope, wholes, own, self._shape_of)
                for scope, own in [
                    ("tfspark_rows", [each for each in served if each[1] not in self._others]),
                    ("tfspark_validation_rows", [e for e in served if e[1] in self._others]),
                ]
            )
        graph.extend(self._editor.nodes())
        behind = [table for stack in stacks for table in stack[1:]]
        for table in behind:
            self._updates.drop(table)
        _drop_unused_reads(graph, tables)
        gone = {table.variables[0] for table in behind}
        exchanges = [
            replace(
                each,
                gradients=tuple(
                    routed.get(g.feed, g) for g in each.gradients if g.variable not in gone
                ),
            )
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
        weights = tuple(program.variables[table.variables[0]] for table in tables)
        names = {each.name for each in weights}
        elementwise = [each for each in program.elementwise if each.weight not in names]
        program = replace(
            program, exchanges=exchanges, marks=self._updates.marks, elementwise=elementwise
        )
        split = SplitTables(weights, wholes, tuple(shards), training, validation)
        return replace(program, others=rest, split=split)

    def _put_first(self, request: str, deliver: str, gradients: Sequence[GradientSpec]) -> None:
        """Order the collectives: those that the ids need, the lookups, and all the others."""
        graph = self._graph
        earlier = graph.ancestors([request])
        for mark in (name for name in self._updates.marks if node_name(name) not in earlier):
            inputs = [graph[mark].input[0], f"^{deliver}"]
            after = graph.add(f"{node_name(mark)}/later", "Identity", inputs, T=graph.dtype(mark))
            graph[mark].input[0] = after.name
        for gradient in gradients:
            graph.wait(gradient.fetch, [deliver])

    def _shards(self, place: Place, table: Table, first: Table) -> Iterable[ShardSpec]:
        """Add the ops that load and save a table's rows, in the variables of its stack's first."""
        graph = self._graph
        for own, name in zip(table.variables, first.variables, strict=True):
            whole, scope = self._program.variables[own], f"{name}/tfspark_shard"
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
                place,
                ids=f"{ids}:0",
                read=lookups.add_gather(graph, f"{scope}/read", name, ids),
                feed=f"{feed}:0",
                write=write,
                allocate=graph.add_assign(f"{scope}/allocate", name, rows.name),
                is_trained=any(each.variable == own for each in self._gradients),
                is_updated_whole=table.is_updated_whole(graph),
            )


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
