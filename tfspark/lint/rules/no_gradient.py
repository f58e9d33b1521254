"""No gradient gets from the records to the weights of a model, a head or a term of the loss.

Argmax, rounding, comparisons and casts to integers have no gradient. Weight decay or another head
keeps the optimiser running, so nothing fails. A teacher whose outputs serve as labels is let be,
and so is a part behind `tf.stop_gradient`, while something else still trains.

Bad:
    loss = tf.reduce_mean(tf.square(tf.round(tf.sigmoid(score)) - flag))

Good:
    loss = tf.reduce_mean(tf.square(tf.sigmoid(score) - flag))
"""

from __future__ import annotations

from collections.abc import Iterator

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.terms import data_terms
from tfspark.lint.analysis.view import View
from tfspark.lint.findings import Severity
from tfspark.lint.infer.values import Step, Value, upstream
from tfspark.lint.rules.problem import Problem

CODE = "no-gradient"

_DELIBERATE = {"PreventGradient", "StopGradient"}
_LOSSES = kinds.CROSS_ENTROPIES | {"Abs", "Log", "LogSoftmax", "Square", "SquaredDifference"}
_COMPARING = kinds.DIFFERENCES | kinds.CROSS_ENTROPIES


def check(view: View) -> Iterator[Problem]:
    (loss,) = view.trace.results
    whole, terms = view.origins[loss], data_terms(view)
    if not whole.inputs:
        yield from _running_metric(view)
    if not (whole.inputs and whole.weights) or loss.step.failures:
        return
    fitted = 0
    for term in terms:
        fitted |= view.origins[term].gradient
    if not fitted:
        yield _nothing_trains(loss, view)
        return
    for term in data_terms(view, scalars_only=True):
        origin = view.origins[term]
        if origin.weights and not origin.gradient:
            cuts = _cuts_behind(term, view)
            if cuts and not any(cut.op in _DELIBERATE for cut in cuts):
                yield _problem(cuts[0], "a term of the loss trains nothing", "warning", view)
            elif cuts and origin.weights & ~fitted and _is_scored(cuts[0], view):
                yield _problem(cuts[0], "a head of the model never trains", "warning", view)
    yield from _untrained_weights(fitted, view)


def _nothing_trains(loss: Value, view: View) -> Problem:
    cuts = [value for step in view.steps for value in step.outputs if _is_cut(value, view)]
    if cuts:
        return _problem(cuts[-1], "no record can change any weight", "error", view)
    return Problem(
        loss.step,
        "no trainable weight lies between the records and the loss",
        "compute the loss from the model's output; only weight decay is being trained",
        {"loss": loss},
    )


def _running_metric(view: View) -> Iterator[Problem]:
    """``tf.metrics`` returns a total over a count, both read from variables that ops update."""
    for step in view.steps:
        sources = upstream([step]) if step.op == "DivNoNan" else ()
        counters = [s for s in sources if s.op in kinds.VARIABLES and s.outputs[0].shape == ()]
        if len(counters) == 2 and not view.origins[step.outputs[0]].weights:
            yield Problem(
                step,
                "the loss is a running metric, which has no gradient",
                "use tf.losses in place of tf.metrics",
            )


def _untrained_weights(fitted: int, view: View) -> Iterator[Problem]:
    cuts = [
        (value, lost)
        for step in view.steps
        for value in step.outputs
        if _is_cut(value, view) and (lost := view.origins[value].weights & ~fitted)
    ]
    excused = 0
    for cut, lost in cuts:
        if cut.op in _DELIBERATE or _is_teacher(cut, view):
            excused |= lost
    for cut, lost in cuts:
        if lost & ~excused:
            name = view.origins.weights(lost & ~excused)[-1].name
            yield _problem(cut, f"variable {name!r} never trains", "warning", view)


def _is_cut(value: Value, view: View) -> bool:
    origin = view.origins[value]
    had_gradient = any(view.origins[source].gradient for source in data_inputs(value.step))
    return bool(had_gradient and origin.inputs and not origin.gradient and _is_used(value, view))


def _is_used(value: Value, view: View) -> bool:
    return bool(view.consumers(value)) or value in view.trace.results


def _cuts_behind(term: Value, view: View) -> list[Value]:
    flat = upstream(
        [term.step], lambda step: (v for v in data_inputs(step) if not view.origins[v].gradient)
    )
    steps = list(flat)
    if any(step.op in _DELIBERATE and view.origins[step.outputs[0]].weights for step in steps):
        steps = [step for step in steps if step.op in _DELIBERATE]
        return [s.outputs[0] for s in steps if view.origins[s.outputs[0]].weights]
    return [value for step in steps for value in step.outputs if _is_cut(value, view)]


def _is_scored(value: Value, view: View) -> bool:
    """Whether a value is what a loss compares with labels."""
    if any(flow.root(loss.logits) is flow.root(value) for loss in view.cross_entropies):
        return True
    return any(
        step.op in kinds.DIFFERENCES and view.origins[flow.other_operand(step, used)].is_label
        for step, used in view.uses(value, lambda step: step.op in kinds.POINTWISE | kinds.RESHAPES)
    )


def _is_teacher(cut: Value, view: View) -> bool:
    """Whether what follows a cut is stopped on purpose, or is the target of a trained output."""
    labels = {loss.labels for loss in view.cross_entropies}

    def flat(step: Step) -> bool:
        trained = any(view.origins[value].gradient for value in step.inputs)
        return not trained and step.op not in _DELIBERATE

    for step, used in view.uses(cut, flat):
        if step.op in _DELIBERATE or used in labels or step.op in _COMPARING:
            return True
        if step.op in kinds.PRODUCTS:
            factor = flow.root(flow.other_operand(step, used))
            if factor.op in _LOSSES:
                return True  # it picks the class, or which records count
    return False


def _problem(cut: Value, effect: str, severity: Severity, view: View) -> Problem:
    if cut.op in _DELIBERATE:
        fix = "take tf.stop_gradient off the prediction; it belongs on targets"
    else:
        fix = (
            "give the loss the scores or probabilities from before this op; to keep the hard value "
            "on the way forward, write soft + tf.stop_gradient(hard - soft)"
        )
    return Problem(
        cut.step,
        f"no gradient passes {cut.op}, so {effect}",
        fix,
        {"input": cut.step.inputs[0]},
        severity,
        cause=("weights", view.origins[cut].weights),
    )
