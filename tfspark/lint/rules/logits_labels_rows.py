"""The logits and the labels of a cross-entropy have different numbers of rows.

Something multiplied or cut the rows on one side only: towers joined on axis 0, steps folded into
the batch, or a slice.

Bad:
    logits = head(tf.concat([left, right], axis=0))  # 2N rows for N labels

Good:
    logits = head(tf.concat([left, right], axis=1))
"""

from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import place, sizes
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem, Rewrite


def explain(failure: Failure) -> Problem | None:
    loss, ctx = failure.loss, failure.ctx
    if loss is None:
        return None
    logits, labels = loss.given_logits, loss.given_labels
    if not logits.dims or not labels.dims or logits.dims[0] == labels.dims[0]:
        return None
    name, other = ("labels", "logits") if logits.dims[0] == ctx.rows else ("logits", "labels")
    change = _row_change(loss.operands[name], ctx)
    rewrites = []
    fix = f"do to the {other} what is done to the rows of the {name}"
    if change is not None and change.type == "ConcatV2":
        times = len(change.inputs) - 1
        copies = [times] + [1] * (len(loss.operands[other].dims) - 1)
        fix = f"tf.concat {place(change)} joins on axis 0; join on axis 1, or repeat the {other}"
        rewrites = [Rewrite(f"tf.tile({other}, {copies})", loss.operands[other])]
    elif change is not None and change.type == "Reshape" and name == "logits":
        fix = (
            f"the reshape {place(change)} folds other axes into the rows; pool or index those "
            "axes first, or give a label for each position"
        )
    elif change is not None:
        fix += f" {place(change)}"
    have, want = sizes(logits, ctx)[0], sizes(labels, ctx)[0]
    return Problem(
        loss.op,
        f"logits have {have} rows but labels have {want}",
        fix,
        loss.operands,
        rewrites=rewrites,
    )


def _row_change(value: Value, ctx: RuleContext) -> OpResult | None:
    """Returns the op that turned the batch's rows into this value's rows."""
    same_rows = flow.with_same_rows(value)
    changes = (s for s in same_rows if any(v.dims[:1] == (ctx.rows,) for v in s.inputs))
    return next(changes, None)
