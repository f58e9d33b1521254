"""Makes a table's update work on a worker's own rows of the stack that the table begins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import tensorflow.compat.v1 as tf

from tfspark.compiler.apply_gradients import sum_duplicates
from tfspark.compiler.partitioner.spec import AllReduce, Collective
from tfspark.compiler.passes.split_tables.duplicates import squares_to_feed
from tfspark.compiler.passes.split_tables.lookups import replace_node
from tfspark.compiler.passes.split_tables.proof import (
    COMBINED,
    COPIES,
    SPARSE_PRODUCT,
    Table,
    data_inputs,
    flag,
)
from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import GradientSpec
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor

_ARITHMETIC = {"ResourceScatterAdd": "AddV2", "ResourceScatterSub": "Sub"}


class UpdateEditor:
    """Call its methods while ``editor`` is building. ``integers`` reads a constant."""

    def __init__(
        self,
        program: Program,
        editor: GraphEditor,
        shape_of: Callable[[str], tf.TensorShape],
        integers: Callable[[str], list[int] | None],
    ) -> None:
        self._graph, self._editor = program.graph, editor
        self._shape_of, self._integers = shape_of, integers
        self._gradients = [g for each in program.gradient_exchanges for g in each.gradients]
        self.marks: dict[str, Collective] = dict(program.marks)

    def gradients_of(self, table: Table) -> list[GradientSpec]:
        return [each for each in self._gradients if each.variable == table.variables[0]]

    def has_rows(self, variable: str) -> bool:
        """Whether each of its gradients can be sent as rows."""
        own = (each for each in self._gradients if each.variable == variable)
        return all(each.fetch_ids or self._sparse_product(each) for each in own)

    def edit(self, stack: Sequence[Table]) -> dict[str, GradientSpec]:
        """Return the stack's gradients, by the feeds of its first table's."""
        graph, editor, table = self._graph, self._editor, stack[0]
        weight, gradients = table.variables[0], {}
        shape_of = tf.raw_ops.VariableShape if graph[weight].op == "VarHandleOp" else tf.shape
        rows = shape_of(input=editor.tensor(weight, graph.dtype(weight)), out_type=tf.int64)[0]
        for own in zip(*map(self.gradients_of, stack), strict=True):
            if own[0].fetch_ids:
                gradients[own[0].feed] = self._summed(table, self._joined(own))
            else:
                gradients[own[0].feed] = self._as_rows(own[0], rows)
        for name, index in table.sized:
            source = graph[name].input[index]
            if graph[name].op == "UnsortedSegmentSum":
                size = tf.cast(rows, graph.dtype(source))
            else:
                dims, value = (editor.tensor(n, graph.dtype(n)) for n in data_inputs(graph[source]))
                size = tf.fill(tf.concat([[rows], tf.cast(dims, tf.int64)[1:]], 0), value)
            graph[name].input[index] = size.name
        for name, shape in (pair for each in stack for pair in each.shapes.items()):
            replace_node(graph, name, tf.constant(shape, graph.dtype(name)).name)
        for name in table.reductions:
            self._combine(name)
        for name in table.nodes:
            graph[name].attr.pop("_output_shapes", None)
        return gradients

    def drop(self, table: Table) -> None:
        """Remove the update of a table that lies behind another. Nodes may still wait for it."""
        feeds = (name for each in self.gradients_of(table) for name in (each.feed, each.feed_ids))
        for name in (*table.nodes, *map(node_name, filter(None, feeds))):
            self._graph.add(name, "NoOp", [f"^{source}" for source in self._graph.sources(name)])

    def _joined(self, gradients: Sequence[GradientSpec]) -> GradientSpec:
        """One gradient for the tables of a stack."""
        if len(gradients) == 1:
            return gradients[0]
        tensor, dtype = self._editor.tensor, self._graph.dtype(gradients[0].fetch)
        *firsts, rows = accumulate((each.shape[0] for each in gradients), initial=0)
        values = tf.concat([tensor(each.fetch, dtype) for each in gradients], 0)
        own = (tensor(str(each.fetch_ids), tf.int64) for each in gradients)
        ids = tf.concat([each + first for each, first in zip(own, firsts, strict=True)], 0)
        shape = (rows, *gradients[0].shape[1:])
        return replace(gradients[0], shape=shape, fetch=values.name, fetch_ids=ids.name)

    def _summed(self, table: Table, gradient: GradientSpec) -> GradientSpec:
        """Send each id once, and update its row once, if the update allows it."""
        graph, editor, dtype = self._graph, self._editor, self._graph.dtype(gradient.feed)
        squares = None if gradient.sums_duplicates else squares_to_feed(graph, table, gradient)
        if squares is None or gradient.fetch_ids is None or gradient.feed_ids is None:
            return gradient
        values, row = editor.tensor(gradient.fetch, dtype), gradient.shape[1:]
        if squares:
            values, row = tf.stack([values, values * values], 1), (2, *row)
        sums, ids = sum_duplicates(values, editor.tensor(gradient.fetch_ids, tf.int64))
        feed, feed_ids = tf.placeholder(dtype, [None, *row]), tf.placeholder(tf.int64, [None])
        total, distinct = sum_duplicates(feed, feed_ids)
        if squares:
            total, of_squares = tf.unstack(total, axis=1)
            for name in squares:
                replace_node(graph, name, tf.cast(of_squares, graph.dtype(name)).name)
        replace_node(graph, gradient.feed, total.name)
        replace_node(graph, gradient.feed_ids, distinct.name)
        for name in table.writes(graph):
            if graph[name].op in _ARITHMETIC:
                self._replace_rows(table, name, gradient.feed_ids)
        names = {"fetch": sums, "fetch_ids": ids, "feed": feed, "feed_ids": feed_ids}
        return replace(gradient, has_squares=bool(squares), **{k: t.name for k, t in names.items()})

    def _replace_rows(self, table: Table, name: str, distinct: str) -> None:
        """TensorFlow adds to a row several times as slowly as it reads and replaces one."""
        graph, node = self._graph, self._graph[name]
        variable, ids, values = data_inputs(node)
        if table.kinds[ids].axis == distinct and values in table.kinds:
            types = {key: node.attr[key] for key in ("dtype", "Tindices")}
            old = graph.add(
                f"{name}/old", "ResourceGather", [variable, ids, *node.input[3:]], **types
            )
            new = graph.add(
                f"{name}/new", _ARITHMETIC[node.op], [old.name, values], T=types["dtype"]
            )
            graph.add(name, "ResourceScatterUpdate", [variable, ids, new.name], **types)

    def _combine(self, name: str) -> None:
        """Follow a reduction over a worker's rows by one over the workers."""
        graph, node, dtype = self._graph, self._graph[name], self._graph.dtype(name)
        op, collective = node.op, AllReduce(COMBINED[node.op], is_always=True)
        own = graph.add(f"{name}/own_rows", op.replace("Mean", "Sum"), node.input, **node.attr)
        total = graph.add(f"{name}/all_rows", "Identity", [own.name], T=dtype).name
        self.marks[total] = collective
        if op == "Mean":
            shape, axes = self._shape_of(data_inputs(node)[0]), self._integers(node.input[1])
            count = math.prod(shape[axis] for axis in axes or ())
            total = (self._editor.tensor(total, dtype) / count).name
        graph.add(name, "Identity", [total], T=dtype)

    def _sparse_product(self, gradient: GradientSpec) -> tf.NodeDef | None:
        """The op that makes a dense gradient for a layer that takes a sparse tensor."""
        node = self._graph[gradient.fetch]
        while node.op in COPIES and node.name not in self.marks and not gradient.is_half:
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
        replace_node(graph, gradient.feed, dense.name)
        names = {
            "fetch": sums,
            "fetch_ids": tf.cast(ids, tf.int64),
            "feed": feed,
            "feed_ids": feed_ids,
        }
        return replace(gradient, sums_duplicates=True, **{k: t.name for k, t in names.items()})
