"""One-hot labels go to a loss that wants class ids, or class ids to one that wants one-hot rows.

The first fails. The second often runs, because a column of ids broadcasts across the classes, and
then trains every class towards the same target.

Bad:
    tf.nn.softmax_cross_entropy_with_logits_v2(labels=ids, logits=logits)  # ids [N, 1]

Good:
    tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids[:, 0], logits=logits)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, element_count, known
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import LogLikelihood, as_softmax
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.findings import Severity
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import KerasProblem, Problem, Rewrite

_WANTS_IDS = "sparse cross-entropy wants class ids but gets one-hot rows"
_WANTS_ROWS = "the loss wants a one-hot row for each record but gets one number"


def explain(failure: Failure) -> Problem | None:
    if failure.loss is None:
        return _handwritten_failure(failure) or _confusion_failure(failure)
    loss = failure.loss
    logits, labels = loss.given_logits, loss.given_labels
    classes = logits.dims[-1] if len(logits.dims) > 1 else None
    if classes is None or classes == 1:
        return None
    if loss.kind != "sparse":
        ids = labels.dims == logits.dims[:-1] and 1 not in logits.dims[1:]
        return _ids_problem(loss.op, logits, labels, "error") if ids else None
    source = flow.root(labels)
    if source.dims[-1:] != (classes,) or element_count(source.shape) != element_count(logits.shape):
        return None
    return Problem(
        loss.op,
        _WANTS_IDS,
        "pass class ids, or call the cross-entropy that is not sparse",
        {"logits": logits, "labels": source},
        rewrites=[Rewrite("tf.argmax(labels, axis=-1)", labels, names={"labels": source})],
    )


def check(ctx: RuleContext) -> Iterator[Problem]:
    for loss in ctx.cross_entropies:
        if loss.kind == "sparse" or not ctx.origins[loss.labels].is_label:
            continue
        logits, labels = loss.given_logits, loss.given_labels
        # Where N happens to be the class count, [N] ids run as one row of labels.
        one_row = len(labels.dims) == len(logits.dims) - 1 and 0 in ctx.batch_axes(labels)
        if _is_column(loss.labels, loss.logits, ctx) or (one_row and loss.labels.dims[:1] == (1,)):
            plain = flow.root(labels).op.type == "Placeholder"
            yield _ids_problem(loss.op, logits, labels, "error" if plain else "warning")
    yield from _handwritten(ctx)


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    edits = []
    if loss.kind == "sparse" and loss.labels == loss.outputs:
        message, advice = _WANTS_IDS, "compile with categorical_crossentropy"
        edits = fixes.switch_keras_loss(loss, "dense")
    elif loss.kind == "dense" and loss.has_one_label:
        advice = "compile with sparse_categorical_crossentropy, or make the labels one-hot"
        message, edits = _WANTS_ROWS, fixes.switch_keras_loss(loss, "sparse")
    elif loss.kind == "sigmoid" and loss.has_one_label:
        message = f"binary cross-entropy gets one label for {loss.units} outputs"
        advice = "for two classes give the last layer one unit and a sigmoid; for more, compile "
        advice += "with sparse_categorical_crossentropy"
    else:
        return
    if loss.units > 1:
        yield KerasProblem(loss.loss_line, message, advice, "error", edits)


def _handwritten(ctx: RuleContext) -> Iterator[Problem]:
    """Checks hand-written losses. A column counts as a weight if anything else picks the class."""
    scored = [term for term in ctx.log_likelihoods if _is_log_softmax(term)]
    columns = [term for term in scored if _is_column(term.labels, term.logarithm, ctx)]
    if not ctx.cross_entropies and len(columns) == len(scored):
        for term in columns:
            direct = flow.root(term.logarithm).op.type in ("Log", "LogSoftmax", "Neg")
            if direct and term.op.type in kinds.PRODUCTS and _only_summed(term.op, ctx):
                yield _ids_problem(term.op, term.logarithm, term.labels, "warning")
    for op, scores, labels in ctx.scoring(kinds.DIFFERENCES):
        sources = [flow.root(value).op.type for value in (scores, labels)]
        if sources == ["Softmax", "Placeholder"] and _is_column(labels, scores, ctx):
            yield _ids_problem(op, scores, labels, "warning")


def _handwritten_failure(failure: Failure) -> Problem | None:
    for term in failure.ctx.log_likelihoods:
        ids = term.labels.dims == term.logarithm.dims[:-1]
        if term.op is failure.op and ids and _is_log_softmax(term):
            return _ids_problem(term.op, term.logarithm, term.labels, "error")
    return None


def _confusion_failure(failure: Failure) -> Problem | None:
    """Explains a count of true and false positives that gets class ids."""
    ctx = failure.ctx
    pair = failure.op.type == "LogicalAnd" and ctx.origins.prediction_and_label(failure.op.inputs)
    counts = known(element_count(value.shape) for value in pair or ())
    if not pair or not counts or 0 in counts or not ctx.distinct:
        return None
    outputs, rest = divmod(counts[0], counts[1])
    if rest or outputs % ctx.rows == 0:
        return None
    return Problem(
        failure.op,
        f"the metric wants a label of 0 or 1 for each output, but gets one label for {outputs}",
        "precision, recall and AUC need one-hot labels, or a model with one output",
        dict(zip(("predictions", "labels"), pair, strict=True)),
    )


def _is_log_softmax(term: LogLikelihood) -> bool:
    return term.log.type == "LogSoftmax" or all(map(as_softmax, term.producers))


def _is_column(labels: Value, scores: Value, ctx: RuleContext) -> bool:
    if len(scores.dims) < 2 or len(scores.dims) - 1 in ctx.batch_axes(scores):
        return False
    return labels.dims == (*scores.dims[:-1], 1) and scores.dims[-1] not in (1, None)


def _only_summed(product: OpResult, ctx: RuleContext) -> bool:
    uses = ctx.uses(product.outputs[0], kinds.ADDITIONS | kinds.REARRANGEMENTS | {"Neg", "Sub"})
    return all(op.type in kinds.AVERAGES for op, _ in uses)


def _ids_problem(op: OpResult, scores: Value, labels: Value, severity: Severity) -> Problem:
    ids = "tf.squeeze(labels, axis=-1)" if len(labels.dims) == len(scores.dims) else "labels"
    if not labels.dtype.startswith("int"):
        ids = f"tf.cast({ids}, tf.int32)"
    return Problem(
        op,
        _WANTS_ROWS,
        "pass one-hot rows, or call a sparse cross-entropy",
        {"scores": scores, "labels": labels},
        severity,
        rewrites=[
            Rewrite(f"tf.one_hot({ids}, {scores.dims[-1]})", labels, names={"labels": labels})
        ],
    )
