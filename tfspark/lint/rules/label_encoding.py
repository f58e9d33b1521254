"""One-hot labels go to a loss that wants class ids, or class ids to one that wants one-hot rows.

The first fails. The second often runs, because a column of ids broadcasts across the classes, and
then trains every class towards the same target.

Bad:
    tf.nn.softmax_cross_entropy_with_logits_v2(labels=ids, logits=logits)  # ids [N, 1]

Good:
    tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids[:, 0], logits=logits)
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.probabilities import as_softmax, log_likelihoods, probability_makers
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.view import View
from tfspark.lint.findings import Severity
from tfspark.lint.infer.values import Step, Value, element_count
from tfspark.lint.rules.problem import Problem

CODE = "label-encoding"


def explain(failure: Failure, survey: Survey) -> Problem | None:
    if failure.loss is None:
        return _handwritten_failure(failure)
    loss = failure.loss
    logits, labels = loss.given_logits, loss.given_labels
    classes = logits.dims[-1] if len(logits.dims) > 1 else None
    if classes is None or classes == 1:
        return None
    if loss.kind != "sparse":
        ids = labels.dims == logits.dims[:-1] and 1 not in logits.dims[1:]
        return _ids_problem(loss.step, logits, labels, "error") if ids else None
    source = flow.root(labels)
    if source.dims[-1:] != (classes,) or element_count(source.shape) != element_count(logits.shape):
        return None
    return Problem(
        loss.step,
        "sparse cross-entropy wants class ids but gets one-hot rows",
        "use tf.argmax(labels, axis=-1), or the cross-entropy that is not sparse",
        {"logits": logits, "labels": source},
    )


def check(view: View) -> Iterator[Problem]:
    for loss in view.cross_entropies:
        if loss.kind == "sparse" or not view.origins[loss.labels].is_label:
            continue
        logits, labels = loss.given_logits, loss.given_labels
        # Where N happens to be the class count, [N] ids run as one row of labels.
        one_row = len(labels.dims) == len(logits.dims) - 1 and 0 in view.batch_axes(labels)
        if _is_column(loss.labels, loss.logits, view) or (one_row and loss.labels.dims[:1] == (1,)):
            plain = flow.root(labels).op == "Placeholder"
            yield _ids_problem(loss.step, logits, labels, "error" if plain else "warning")
    yield from _handwritten(view)


def _handwritten(view: View) -> Iterator[Problem]:
    """A column that scales log-probabilities is a weight if anything else picks the class."""
    scored = [term for term in log_likelihoods(view) if _is_log_softmax(term.log, view)]
    columns = [term for term in scored if _is_column(term.labels, term.logarithm, view)]
    if not view.cross_entropies and len(columns) == len(scored):
        for term in columns:
            direct = flow.root(term.logarithm).op in ("Log", "LogSoftmax", "Neg")
            if direct and term.step.op in kinds.PRODUCTS and _only_summed(term.step, view):
                yield _ids_problem(term.step, term.logarithm, term.labels, "warning")
    for step in view.steps:
        if step.op in kinds.DIFFERENCES:
            predicted, wanted = sorted(step.inputs, key=lambda v: view.origins[v].is_label)
            if (
                flow.root(predicted).op == "Softmax"
                and flow.root(wanted).op == "Placeholder"
                and _is_column(wanted, predicted, view)
            ):
                yield _ids_problem(step, predicted, wanted, "warning")


def _handwritten_failure(failure: Failure) -> Problem | None:
    for term in log_likelihoods(failure.view):
        ids = term.labels.dims == term.logarithm.dims[:-1]
        if term.step is failure.step and ids and _is_log_softmax(term.log, failure.view):
            return _ids_problem(term.step, term.logarithm, term.labels, "error")
    return None


def _is_log_softmax(log: Step, view: View) -> bool:
    return log.op == "LogSoftmax" or all(map(as_softmax, probability_makers(log.inputs[0], view)))


def _is_column(labels: Value, scores: Value, view: View) -> bool:
    if len(scores.dims) < 2 or len(scores.dims) - 1 in view.batch_axes(scores):
        return False
    return labels.dims == (*scores.dims[:-1], 1) and scores.dims[-1] not in (1, None)


def _only_summed(product: Step, view: View) -> bool:
    def passes(step: Step) -> bool:
        return step.op in kinds.ADDITIONS | {"Neg", "Sub"} or flow.is_rearrangement(step)

    return all(step.op in kinds.AVERAGES for step, _ in view.uses(product.outputs[0], passes))


def _ids_problem(step: Step, scores: Value, labels: Value, severity: Severity) -> Problem:
    ids = "tf.squeeze(labels, axis=-1)" if len(labels.dims) == len(scores.dims) else "labels"
    if not (labels.spec.dtype or "").startswith("int"):
        ids = f"tf.cast({ids}, tf.int32)"
    return Problem(
        step,
        "the loss wants a one-hot row for each record but gets one number",
        f"use tf.one_hot({ids}, {scores.dims[-1]}), or sparse cross-entropy",
        {"scores": scores, "labels": labels},
        severity,
    )
