"""The loss calls Python through `tf.py_func`, `tf.py_function` or `tf.numpy_function`.

The workers get a serialized graph. It holds only a token for the function, which means nothing
outside the process that built it.

Bad:
    x = tf.py_func(np.log1p, [x], tf.float32)

Good:
    x = tf.math.log1p(x)
"""

from collections.abc import Iterator

from tfspark.graph.op_types import PYTHON_CALLS
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.run.ops:
        if op.type in PYTHON_CALLS:
            yield Problem(
                op,
                "the loss calls a Python function, which cannot be serialized for the workers",
                "write it with TensorFlow ops, or apply it to the records first, in rdd.map",
                severity="error",
            )
