"""No gradient gets from the records to the weights of a model, a head or a term of the loss.

Argmax, rounding, comparisons and casts to integers have no gradient. Weight decay or another head
keeps the optimiser running, so nothing fails. The rule allows a teacher whose outputs serve as
labels, and a part behind `tf.stop_gradient`, as long as something else still trains.

Bad:
    loss = tf.reduce_mean(tf.square(tf.round(tf.sigmoid(score)) - flag))

Good:
    loss = tf.reduce_mean(tf.square(tf.sigmoid(score) - flag))
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.analysis.terms import data_terms
from tfspark.lint.findings import Severity
from tfspark.lint.rules.problem import Problem

_DELIBERATE = {"PreventGradient", "StopGradient"}
_LOSSES = kinds.CROSS_ENTROPIES | {"Abs", "Log", "LogSoftmax", "Square", "SquaredDifference"}
_COMPARING = kinds.DIFFERENCES | kinds.CROSS_ENTROPIES


def check(ctx: RuleContext) -> Iterator[Problem]:
    (loss,) = ctx.run.results
    whole = ctx.origins[loss]
    if not whole.inputs:
        yield from _running_metric(ctx)
    if not (whole.inputs and whole.weights) or loss.op.failures:
        return
    fitted = 0
    for term in ctx.terms:
        fitted |= ctx.origins[term].gradient
    if not fitted:
        yield _nothing_trains(loss, ctx)
        return
    for term in data_terms(ctx.run.results, ctx.origins, scalars_only=True):
        origin = ctx.origins[term]
        if origin.weights and not origin.gradient:
            cuts = _cuts_behind(term, ctx)
            if cuts and not any(cut.op.type in _DELIBERATE for cut in cuts):
                yield _problem(cuts[0], "a term of the loss trains nothing", "warning", ctx)
            elif cuts and origin.weights & ~fitted and _is_scored(cuts[0], ctx):
                yield _problem(cuts[0], "a head of the model never trains", "warning", ctx)
    yield from _untrained_weights(fitted, ctx)


def _nothing_trains(loss: Value, ctx: RuleContext) -> Problem:
    if cuts := _cuts(ctx.ops, ctx):
        return _problem(cuts[-1], "no record can change any weight", "error", ctx)
    return Problem(
        loss.op,
        "no trainable weight lies between the records and the loss",
        "compute the loss from the model's output; only weight decay is being trained",
        {"loss": loss},
    )


def _running_metric(ctx: RuleContext) -> Iterator[Problem]:
    """Reports a ``tf.metrics`` value, which is a total over a count, both read from variables."""
    for op in ctx.of_type(["DivNoNan"]):
        sources = upstream([op])
        counters = [s for s in sources if s.type in kinds.VARIABLES and s.outputs[0].shape == ()]
        if len(counters) == 2 and not ctx.origins[op.outputs[0]].weights:
            yield Problem(
                op,
                "the loss is a running metric, which has no gradient",
                "use tf.losses in place of tf.metrics",
            )


def _untrained_weights(fitted: int, ctx: RuleContext) -> Iterator[Problem]:
    cuts = [(v, lost) for v in _cuts(ctx.ops, ctx) if (lost := ctx.origins[v].weights & ~fitted)]
    excused = 0
    for cut, lost in cuts:
        if cut.op.type in _DELIBERATE or _is_teacher(cut, ctx):
            excused |= lost
    for cut, lost in cuts:
        if lost & ~excused:
            name = ctx.origins.weights(lost & ~excused)[-1].name
            yield _problem(cut, f"variable {name!r} never trains", "warning", ctx)


def _cuts(ops: list[OpResult], ctx: RuleContext) -> list[Value]:
    return [value for op in ops for value in op.outputs if _is_cut(value, ctx)]


def _is_cut(value: Value, ctx: RuleContext) -> bool:
    origin = ctx.origins[value]
    had_gradient = any(ctx.origins[source].gradient for source in data_inputs(value.op))
    is_used = ctx.consumers(value) or value in ctx.run.results
    return bool(had_gradient and origin.inputs and not origin.gradient and is_used)


def _cuts_behind(term: Value, ctx: RuleContext) -> list[Value]:
    def flat(op: OpResult) -> list[Value]:
        return [value for value in data_inputs(op) if not ctx.origins[value].gradient]

    ops = list(upstream([term.op], flat))
    if any(op.type in _DELIBERATE and ctx.origins[op.outputs[0]].weights for op in ops):
        ops = [op for op in ops if op.type in _DELIBERATE]
        return [s.outputs[0] for s in ops if ctx.origins[s.outputs[0]].weights]
    return _cuts(ops, ctx)


def _is_scored(value: Value, ctx: RuleContext) -> bool:
    """Returns whether a loss compares this value with labels."""
    if any(flow.root(loss.logits) is flow.root(value) for loss in ctx.cross_entropies):
        return True
    return any(
        op.type in kinds.DIFFERENCES and ctx.origins[flow.other_operand(op, used)].is_label
        for op, used in ctx.uses(value, kinds.POINTWISE | kinds.RESHAPES)
    )


def _is_teacher(cut: Value, ctx: RuleContext) -> bool:
    """Returns whether a value without gradient is stopped on purpose, or serves as a target."""
    labels = {loss.labels for loss in ctx.cross_entropies}

    def flat(op: OpResult) -> bool:
        trained = any(ctx.origins[value].gradient for value in op.inputs)
        return not trained and op.type not in _DELIBERATE

    for op, used in ctx.uses(cut, flat):
        if op.type in _DELIBERATE or used in labels or op.type in _COMPARING:
            return True
        if op.type in kinds.PRODUCTS:
            factor = flow.root(flow.other_operand(op, used))
            if factor.op.type in _LOSSES:
                return True  # it picks the class, or which records count
    return False


def _problem(cut: Value, effect: str, severity: Severity, ctx: RuleContext) -> Problem:
    if cut.op.type in _DELIBERATE:
        fix = "take tf.stop_gradient off the prediction; it belongs on targets"
    else:
        fix = (
            "give the loss the scores or probabilities from before this op; to keep the hard value "
            "on the way forward, write soft + tf.stop_gradient(hard - soft)"
        )
    return Problem(
        cut.op,
        f"no gradient passes {cut.op.type}, so {effect}",
        fix,
        {"input": cut.op.inputs[0]},
        severity,
        cause=("weights", ctx.origins[cut].weights),
    )
