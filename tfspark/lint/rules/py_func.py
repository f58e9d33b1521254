"""The loss calls Python through `tf.py_func`, `tf.py_function` or `tf.numpy_function`.

The graph travels to the workers as data. It holds only a token for the function, which means
nothing outside the process that built it.

Bad:
    x = tf.py_func(np.log1p, [x], tf.float32)

Good:
    x = tf.math.log1p(x)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint.analysis.view import View
from tfspark.lint.op_kinds import PYTHON_CALLS
from tfspark.lint.rules.problem import Problem

CODE = "py-func"


def check(view: View) -> Iterator[Problem]:
    for step in view.trace.steps:
        if step.op in PYTHON_CALLS:
            yield Problem(
                step,
                "the loss calls a Python function, which cannot travel to the workers",
                "write it with TensorFlow ops, or apply it to the records first, in rdd.map",
                severity="error",
            )
