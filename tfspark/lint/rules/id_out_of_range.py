"""A label or an id lies outside the range that the loss or the embedding table has.

Labels that count from 1 need one more unit than there are classes. Where the checker sees the data,
this is an error. Where only a clip, a remainder or a hash sets the range, it is a warning.

Bad:
    model.add(keras.layers.Dense(3, "softmax"))  # the labels are 1, 2 and 3

Good:
    model.fit(x, labels - 1)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.ranges import integer_range
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_LOOKUPS = ("GatherV2", "ResourceGather")
_TABLE = ("rows in the table", "give the table a row for each id, counting from 0")
_CLASSES = ("classes", "number the classes from 0, and give the last layer a unit for each")


def explain(failure: Failure) -> Problem | None:
    return next(_lookup(failure.op, failure.ctx), None) if failure.op.type in _LOOKUPS else None


def check(ctx: RuleContext) -> Iterator[Problem]:
    for loss in ctx.cross_entropies:
        if loss.kind == "sparse" and loss.logits.dims:
            layer = flow.producers(loss.given_logits)[0]
            yield from _outside(loss.op, layer, loss.labels, loss.logits.dims[-1], ctx)
        if loss.kind == "sparse" and _has_fractions(loss.labels, ctx):
            yield Problem(
                loss.op,
                "sparse cross-entropy wants class ids, but the labels have fractions",
                "number the classes from 0; a quantity needs a regression loss",
                {"labels": flow.root(loss.labels)},
            )
        span = integer_range(loss.labels, ctx) if loss.kind == "sigmoid" else None
        if span and span.is_observed and (span.low < 0 or span.high > 1):
            yield Problem(
                loss.op,
                f"binary cross-entropy wants labels of 0 or 1, but gets {span.low} to {span.high}",
                "encode two classes as 0 and 1; more classes need a categorical loss",
                {"labels": loss.given_labels},
            )
    for op in ctx.of_type(_LOOKUPS):
        yield from _lookup(op, ctx)
    for op in ctx.of_type(["OneHot"]):
        span, depth = integer_range(op.inputs[0], ctx), op.inputs[1].scalar
        if span and depth and span.is_observed and span.high >= depth:
            yield Problem(
                op,
                f"the ids go up to {span.high}, so tf.one_hot of depth {depth} gives rows of zeros",
                "number the classes from 0, or raise the depth",
                {"ids": op.inputs[0]},
            )


def _has_fractions(ids: Value, ctx: RuleContext) -> bool:
    """Returns whether the library call that takes some fed ids cuts off their fractions."""
    fed = ctx.feeds.data.get(flow.root(ids).op.node)
    if fed is None or fed.dtype.kind != "f" or not (fed % 1 > 0).any():
        return False
    casts = (op for op in upstream([ids.op]) if op.type == "Cast")
    return all(op.call_site.call == ids.op.call_site.call for op in casts)


def _lookup(op: OpResult, ctx: RuleContext) -> Iterator[Problem]:
    table, ids = op.inputs[:2]
    on_rows = op.type == "ResourceGather" or op.inputs[2].scalar == 0
    if on_rows and table.dims and flow.root(table).op.type in kinds.VARIABLES:
        yield from _outside(op, op, ids, table.dims[0], ctx)


def _outside(
    op: OpResult, shown: OpResult, ids: Value, count: int | None, ctx: RuleContext
) -> Iterator[Problem]:
    """Reports ids that ``op`` will refuse, at the line of ``shown``, which set their count."""
    span = integer_range(ids, ctx)
    if span and count is not None and (span.high >= count or (span.is_observed and span.low < 0)):
        what, advice = _TABLE if op.type in _LOOKUPS else _CLASSES
        go = "go" if span.is_observed else "may go"
        yield Problem(
            shown,
            f"the ids {go} from {span.low} to {span.high}, but there are {count} {what}",
            advice,
            {"ids": ids},
            "error" if span.is_observed and not op.guards else "warning",
            cause=op.node,
        )
