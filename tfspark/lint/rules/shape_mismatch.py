"""An op will fail on the shapes that it gets, for a reason that no other rule names.

TensorFlow checks shapes as it builds a graph, but only those that it knows by then. The rest fail
once training has started.

Bad:
    tf.concat([left, right], 0) + left  # [2N, D] + [N, D]

Good:
    tf.concat([left, right], 0) + tf.tile(left, [2, 1])
"""

import re
from collections.abc import Iterator

from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.rules.problem import KerasProblem, Problem


def explain(failure: Failure) -> Problem:
    op, ctx = failure.op, failure.ctx
    operands = failure.by_name
    what = "a shape assertion" if op.type == "Assert" else op.type
    rows, error = failure.met_at or (ctx.rows, op.error)
    said = f"TensorFlow says: {error}"
    if not failure.when and re.search(rf"\b{rows}\b", said):
        said = f"with N = {rows}, {said}"
    fix = "take the op's sizes and indices from tf.shape(input), or give it the shape it expects"
    if len(operands) > 1:
        fix = "make these shapes fit where they are made; take sizes from tf.shape, not constants"
    notes = [] if op.type == "Assert" else [said]
    return Problem(op, f"{what} will fail on these shapes", fix, operands, notes=notes)


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if not loss.is_refused or loss.outputs == loss.labels:
        return
    advice = "give the outputs the labels' shape: check the layers' units, padding and strides"
    if len(loss.labels) > len(loss.outputs):
        advice = "give the model an output for each label; a recurrent layer needs return_sequences"
    message = f"{loss.name} cannot pair these outputs with these labels"
    yield KerasProblem(loss.loss_line, message, advice, "error")
