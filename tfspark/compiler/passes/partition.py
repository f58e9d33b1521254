"""Splits the program along the batch axis, and marks the collectives that it then needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.compiler.apply_gradients import sum_duplicates
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.partitioner import partition as partitioner
from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import GradientSpec
from tfspark.graph.graph_defs import node_name
from tfspark.graph.graph_editor import GraphEditor
from tfspark.graph.node_index import NodeIndex
from tfspark.graph.op_types import PLACEHOLDERS
from tfspark.graph.symbolic.values import Spec


def partition(
    program: Program,
    inputs: Mapping[str, Spec],
    constants: Mapping[str, Spec],
    parallel: DataParallel,
) -> tuple[Program, partitioner.Partition]:
    """``inputs`` and ``constants`` are as for the partitioner."""
    graph, exchanges = program.graph, program.gradient_exchanges
    gradients = [each for exchange in exchanges for each in exchange.gradients]
    # The updates are left out, unless they wait for the records. They are most of a small model.
    on_batch = graph.descendants(program.inputs)
    effects = on_batch.intersection(graph.sources(program.effects))
    results = partitioner.Results(
        whole=[*program.figures, *(each.loss_scale for each in exchanges if each.loss_scale)],
        summed=[each.loss for each in exchanges if each.loss],
        gradients=[each.fetch for each in gradients if not each.fetch_ids],
        rows=[(each.fetch, each.fetch_ids) for each in gradients if each.fetch_ids],
        ops=sorted(effects),
    )
    fed = {
        node.name: _spec_of(node)
        for node in graph.graph_def.node
        if node.op in PLACEHOLDERS and node.name not in inputs
    }
    batching = parallel.batching
    found = partitioner.partition(
        graph.graph_def,
        inputs,
        {**fed, **constants},
        results,
        batching.size,
        workers=batching.size // batching.rows,
        sync_batch_norm=parallel.sync_batch_norm,
    )
    graph = NodeIndex(graph.graph_def)
    editor = GraphEditor("tfspark_distinct_rows")

    def placed(gradient: GradientSpec) -> GradientSpec:
        if gradient.fetch in found.whole:
            return replace(gradient, is_whole=True)
        if not (gradient.sums_duplicates and gradient.fetch_ids):
            return gradient
        with editor.building():
            values = editor.tensor(gradient.fetch, graph.dtype(gradient.fetch))
            values, ids = sum_duplicates(values, editor.tensor(gradient.fetch_ids, tf.int64))
        return replace(gradient, fetch=values.name, fetch_ids=ids.name)

    exchanges = [replace(each, gradients=tuple(map(placed, each.gradients))) for each in exchanges]
    graph.extend(editor.nodes())
    feeds = (name for each in exchanges for name in each.feeds)
    roots = [program.effects, *program.figures, *local_results(exchanges), *feeds, found.layout]
    graph.keep(graph.ancestors([*roots, *program.inputs, program.side_effects]))
    marks = {name: kind for name, kind in found.marks.items() if node_name(name) in graph}
    program = replace(program, graph=graph, exchanges=exchanges, layout=found.layout, marks=marks)
    return program, found


def _spec_of(placeholder: tf.NodeDef) -> Spec:
    shape = tf.TensorShape(placeholder.attr["shape"].shape)
    sizes = None if shape.rank is None else tuple(shape.as_list())
    return Spec(tf.as_dtype(placeholder.attr["dtype"].type).name, sizes)
