"""Applies a rule's suggested code to the checker's copy of a graph, so that it can be checked."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import tensorflow.compat.v1 as tf

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.symbolic.nodes import Edge, Graph, Node, Shape
from tfspark.graph.symbolic.schedule import needed_by
from tfspark.graph.symbolic.values import Value
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_LOSSES = {
    "sparse": "tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tf.cast(labels, tf.int64), ",
    "dense": "tf.nn.softmax_cross_entropy_with_logits_v2(labels=tf.cast(labels, logits.dtype), ",
    "sigmoid": "tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.cast(labels, logits.dtype), ",
}

Tensor = tuple[Edge, str | None, Shape]  # with its dtype and its static shape


class CannotRewrite(Exception):
    """TensorFlow refuses the code, or the code concerns tensors inside a function or a loop."""


@contextlib.contextmanager
def rewritten(problem: Problem, ctx: RuleContext) -> Iterator[Graph]:
    """Gives the graph with a problem's rewrites. The nodes get their inputs back afterwards."""
    before = {node: list(node.inputs) for node in ctx.graph.nodes}
    try:
        yield _rewrite(problem, ctx)
    finally:
        for node, inputs in before.items():
            node.inputs = inputs


def _rewrite(problem: Problem, ctx: RuleContext) -> Graph:
    graph = ctx.graph
    made: dict[Value, Tensor] = {}
    roots = [*graph.results, *graph.metrics]
    for rewrite in problem.rewrites:
        op, mentioned = rewrite.op or problem.op, rewrite.names or problem.operands
        target = rewrite.operand or op.outputs[0]
        made[target] = _build(rewrite.code, {name: _tensor(v) for name, v in mentioned.items()})
        old, new = _tensor(target)[0], made[target][0]
        for node in graph.nodes:
            if old in node.inputs and (not rewrite.operand or node.call == op.node.call):
                node.inputs = [new if edge == old else edge for edge in node.inputs]
        roots = [new if edge == old else edge for edge in roots]
    results, metrics = roots[: len(graph.results)], roots[len(graph.results) :]
    for loss in ctx.cross_entropies:
        if not made.keys().isdisjoint(loss.operands.values()):
            # A loss function builds other ops for other ranks, so the graph ends in a new one.
            names = {name: made.get(v) or _tensor(v) for name, v in loss.operands.items()}
            code = f"tf.reduce_mean({_LOSSES[loss.kind]}logits=logits))"
            results, metrics = [_build(code, names)[0]], []
    for op in ctx.run.ops:
        # A reduction with no axis lists the axes that its input had when it was built.
        is_total = op.type in kinds.REDUCTIONS - kinds.ARG_EXTREMES and op.outputs[0].shape == ()
        if is_total and not op.scope and ctx.origins[op.outputs[0]].inputs:
            reduced = (op.node.inputs[0], op.outputs[0].spec.dtype, None)
            op.node.inputs[1] = _build("tf.range(tf.rank(x))", {"x": reduced})[0]
    nodes = needed_by(node for node, _ in (*results, *metrics))
    return replace(graph, results=results, metrics=metrics, nodes=nodes)


def _tensor(value: Value) -> Tensor:
    op = value.op
    if op.scope or op.node.type.endswith(("If", "Case", "Switch", "While")):
        raise CannotRewrite
    shape = None if value.shape is None else (None,) * len(value.shape)
    return (op.node, value.index), value.spec.dtype, shape


def _build(code: str, names: Mapping[str, Tensor]) -> Tensor:
    """Builds a rule's code in a scratch graph, and wires its nodes to the named tensors."""
    with tf.Graph().as_default():
        try:
            inputs = {name: tf.placeholder(*tensor[1:]) for name, tensor in names.items()}
            result = eval(code, {"tf": tf, **inputs})
        except (NameError, TypeError, ValueError) as error:
            raise CannotRewrite from error
    built = read_live([result])
    edges: dict[Node, Edge] = {
        node: names[name][0]
        for name, placeholder in inputs.items()
        for node in built.nodes
        if node.live is placeholder.op
    }
    for node in built.nodes:
        node.inputs = [edges.get(edge[0], edge) for edge in node.inputs]
    shape = None if result.shape.rank is None else (None,) * result.shape.rank
    return edges.get(built.results[0][0], built.results[0]), result.dtype.name, shape
