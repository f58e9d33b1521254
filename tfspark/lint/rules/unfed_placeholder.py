"""The loss needs a placeholder that nothing feeds.

Workers feed the dataset's tensors and the values in `tensor_with_value`, and nothing else. A
session feeds its `feed_dict`. `check_shapes` knows neither, so it does not report this.

Bad:
    keep = tf.placeholder(tf.float32, [])
    TFOptimizer.from_loss(loss, Adam())

Good:
    TFOptimizer.from_loss(loss, Adam(), tensor_with_value={keep: (0.5, 1.0)})
"""

from collections.abc import Iterator

from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_BY_SESSION = "add it to the feed_dict"
_BY_DATASET = (
    "make it an input of the dataset, pass "
    "tensor_with_value={placeholder: (training value, validation value)}"
)


def check(ctx: RuleContext) -> Iterator[Problem]:
    advice = _BY_SESSION if ctx.feeds.data else _BY_DATASET
    for op in ctx.run.ops:
        if op.node in ctx.feeds.unfed:
            yield Problem(
                op,
                f"the loss needs placeholder {op.node.name!r}, which nothing feeds",
                f"{advice}, or use tf.placeholder_with_default",
                severity="error",
            )
