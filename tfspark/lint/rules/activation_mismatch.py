"""The last activation does not suit the loss: sigmoids for one class of many, or the reverse.

A categorical loss scores only the true class. Sigmoids do not compete, so all of them rise to 1. A
binary loss on a softmax asks several outputs to reach 1, though together they sum to 1.

Bad:
    loss = -tf.reduce_mean(tf.reduce_sum(onehot * tf.math.log(tf.sigmoid(scores)), axis=1))

Good:
    loss = -tf.reduce_mean(tf.reduce_sum(onehot * tf.nn.log_softmax(scores), axis=1))
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import is_layer_output
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import KerasProblem, Problem

_ADVICE = "pair a softmax with a categorical loss, or sigmoids with a binary one"


def check(ctx: RuleContext) -> Iterator[Problem]:
    for sigmoid, scores, product, labels in _log_sigmoids(ctx):
        is_whole_loss = scores.dims[-1:] != (1,) or ctx.terms == product.outputs
        if (
            is_layer_output(flow.root(scores).op)
            and labels.shape == scores.shape
            and len(scores.dims) > 1
            and is_whole_loss
            and _leads_only_to(scores, product, ctx)
        ):
            message = "the loss scores only the true class, so these sigmoids all rise to 1"
            yield Problem(sigmoid, message, _ADVICE, {"scores": scores, "labels": labels})


def _log_sigmoids(ctx: RuleContext) -> Iterator[tuple[OpResult, Value, OpResult, Value]]:
    """Yields each sigmoid whose logarithm labels weigh, its input, the product and the labels."""
    for term in ctx.log_likelihoods:
        if term.log.type == "Log" and term.op.type in kinds.PRODUCTS:
            sigmoid, *others = term.producers
            if not others and sigmoid.type == "Sigmoid":
                yield sigmoid, sigmoid.inputs[0], term.op, term.labels
    for op in ctx.of_type(["Softplus"]):  # log_sigmoid(x) is -softplus(-x)
        negated = op.inputs[0].op
        for user, _ in ctx.uses(op.outputs[0], {"Neg"}):
            pair = user.type in kinds.PRODUCTS and ctx.origins.prediction_and_label(user.inputs)
            if pair and negated.type == "Neg":
                yield op, negated.inputs[0], user, pair[1]


def _leads_only_to(value: Value, product: OpResult, ctx: RuleContext) -> bool:
    """Returns False if anything else, such as ``log(1 - p)`` or a sum, also reads the scores."""
    while len(users := ctx.consumers(value)) == 1 and users[0] is not product:
        value = users[0].outputs[0]
    return users == [product]


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if loss.kind in ("dense", "sparse"):
        is_wrong = loss.activation == "sigmoid" and loss.units > 1
    else:  # with two classes, each output is the other's complement
        is_wrong = loss.kind == "sigmoid" and loss.activation == "softmax" and loss.units > 2
    if is_wrong:
        message = f"the last layer ends in a {loss.activation}, but the loss is {loss.name}"
        yield KerasProblem(loss.layer_line, message, _ADVICE)
