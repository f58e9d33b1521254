"""The loss is not a scalar.

The `tf.nn` cross-entropies give one value for each record. Their gradient is that of the sum, so
the step would grow with the batch and depend on the number of workers. `TFOptimizer` refuses
such a loss. A script that gives it to `minimize` or to a tape is not reported.

Bad:
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)

Good:
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
"""

from collections.abc import Iterator

from tfspark.graph.symbolic.values import Value, element_count
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem, Rewrite


def check(ctx: RuleContext) -> Iterator[Problem]:
    (loss,) = ctx.run.results
    if not loss.dims or (ctx.feeds.guessed and _is_minimized(loss)):
        return
    yield Problem(
        loss.op,
        f"the loss has rank {len(loss.dims)}, but training on Spark needs a scalar",
        "average the records' losses",
        {"loss": loss},
        "warning" if ctx.feeds.guessed or element_count(loss.shape) == 1 else "error",
        cause=__name__,
        rewrites=[Rewrite("tf.reduce_mean(loss)", loss)],
    )


def _is_minimized(loss: Value) -> bool:
    """Returns whether the graph has its own train op. ``minimize`` takes the sum of a vector."""
    op = loss.op.node.live
    return op is not None and bool(op.graph.get_collection("train_op"))
