"""The logits and the labels of a cross-entropy have ranks that do not fit.

Sparse cross-entropy wants logits with one axis more than the labels; the other kinds want equal
ranks. TensorFlow misses the mistake when a bare `tf.squeeze` hides a rank, and the job then fails
on an executor. tf-slim's ResNets return [N, 1, 1, C].

Bad:
    tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), logits)  # logits [N, 1, 1, C]

Good:
    tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y, 1), tf.squeeze(logits, [1, 2]))
"""

from collections.abc import Iterator

from tfspark.graph.op_types import POINTWISE
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.losses import CrossEntropy
from tfspark.lint.edits import Edit, find_call
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import KerasProblem, Problem, Rewrite

_WANTS = {
    "sparse": "sparse cross-entropy wants logits [N, C] and labels [N]",
    "dense": "softmax cross-entropy wants logits [N, C] and labels [N, C]",
    "sigmoid": "sigmoid cross-entropy wants logits and labels of one shape",
}


def explain(failure: Failure) -> Problem | None:
    loss = failure.loss
    if loss is None:
        return None
    logits, labels = loss.given_logits.shape, loss.given_labels.shape
    if logits is None or labels is None:
        return None
    extra = len(logits) - len(labels) - (loss.kind == "sparse")
    if extra == 0 or (loss.kind == "sparse" and extra == -1 and labels[-1:] == (1,) and _cut(loss)):
        return None
    message = f"logits have rank {len(logits)} but labels have rank {len(labels)}"
    if len(logits) == len(labels):
        message = f"logits and labels both have rank {len(labels)}, but logits need an axis more"
    advice, rewrites, edits = _fix(loss)
    advice = _WANTS[loss.kind] + advice
    return Problem(loss.op, message, advice, loss.operands, rewrites=rewrites, edits=edits)


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    for_a_record = ((), (1,)) if loss.kind == "sparse" else ((loss.units,),)
    has_positions = any(size > 1 for size in loss.outputs[:-1])
    if loss.kind in ("dense", "sparse") and has_positions and loss.labels in for_a_record:
        yield KerasProblem(
            loss.loss_line,
            "the model gives an output for each position, but there is one label for each record",
            "flatten or pool before the last layer, or let a recurrent layer return its last step",
            "error",
        )


def _cut(loss: CrossEntropy) -> bool:
    """Returns whether the loss function itself squeezed the last axis off a column of labels."""
    logits, labels = loss.given_logits.dims, loss.given_labels.dims
    return logits[:-1] != labels[:-1] and 1 not in logits[1:-1]


def _fix(loss: CrossEntropy) -> tuple[str, list[Rewrite], list[Edit]]:
    logits, labels = loss.given_logits, loss.given_labels
    last = len(logits.dims) - 1
    spare = {
        "logits": [
            a for a in fixes.unit_axes(logits) if a and (a < last or loss.kind == "sigmoid")
        ],
        "labels": [a for a in fixes.unit_axes(labels) if a],
    }
    left = {name: len(value.dims) - len(spare[name]) for name, value in loss.operands.items()}
    if left["logits"] - left["labels"] != (loss.kind == "sparse"):
        if left["logits"] > left["labels"]:
            middle = list(range(1, last - left["labels"] + 1 + (loss.kind != "sparse")))
            code = f"tf.reduce_mean(logits, axis={middle})"
            advice = "; give a label for each position, or pool the axes that have none"
            return advice, [Rewrite(code, logits)], []
        return "; give the model an output for each label, or keep one label a record", [], []
    rewrites: list[Rewrite] = []
    edits: list[Edit] = []
    call = find_call(loss.op.call_site.line, r".*cross_entropy.*")
    for position, name in enumerate(("labels", "logits")):
        if axes := spare[name]:
            rewrites.insert(0, Rewrite(fixes.squeeze(name, axes), loss.operands[name]))
            if argument := call and call.argument(position, name):
                edits += argument.subscripted(fixes.dropping(axes))
    bare = labels.behind(POINTWISE).op
    if fixes.is_bare_squeeze(bare):
        axes = [axis for axis in fixes.unit_axes(bare.inputs[0]) if axis]
        named, added = fixes.squeeze_only(bare, axes, "labels")
        rewrites, edits = rewrites + named, edits + added
    return "", rewrites, edits
