"""An op will fail on the shapes that it gets, for a reason that no other rule names.

TensorFlow checks shapes as it builds a graph, but only those that it knows by then. The rest fail
on an executor, once the job has started.

Bad:
    tf.concat([left, right], 0) + left  # [2N, D] + [N, D]

Good:
    tf.concat([left, right], 0) + tf.tile(left, [2, 1])
"""

from __future__ import annotations

from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.rules.problem import Problem

CODE = "shape-mismatch"


def explain(failure: Failure, survey: Survey) -> Problem:
    step = failure.step
    return Problem(
        step,
        f"{step.op} will fail on these shapes: {step.error}",
        "make the shapes agree",
        {f"input {i}": value for i, value in enumerate(failure.operands)},
    )
