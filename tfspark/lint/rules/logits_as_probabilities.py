"""Raw scores are used as if they were probabilities: under a logarithm, or as soft labels.

Keras's losses and `tf.losses.log_loss` expect probabilities by default. Keras clips scores into
(0, 1), which leaves most of them no gradient; a bare `tf.log` gives NaN. A binary
accuracy cuts at 0.5, but logits part at 0.

Bad:
    tf.keras.losses.SparseCategoricalCrossentropy()(y, scores)

Good:
    tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, scores)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.keras_losses import KerasLoss
from tfspark.lint.analysis.probabilities import is_layer_output, probability_producers
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import KerasProblem, Problem, Rewrite


def check(ctx: RuleContext) -> Iterator[Problem]:
    scored = [(term.log, term.op, {"labels": term.labels}) for term in ctx.log_likelihoods]
    # The labels may be constants, as a GAN's are.
    scored += [(log, log, {}) for log in ctx.of_type(["Log"]) if _is_clipped_below_one(log)]
    for log, op, labels in scored:
        if log.type != "Log":
            continue
        producers = probability_producers(log.inputs[0], ctx.origins)
        if all(
            is_layer_output(producer) or _is_cut_at_one(producer, ctx) for producer in producers
        ):
            yield Problem(
                op,
                "the loss takes the logarithm of raw scores, as if they were probabilities",
                "pass from_logits=True to a Keras loss, use a cross-entropy that takes logits, "
                "or apply tf.nn.softmax or tf.sigmoid first",
                {"scores": producers[0].outputs[0], **labels},
                cause=producers[0].node,
            )
    for loss in ctx.cross_entropies:
        for op in ctx.run.ops if loss.kind == "sigmoid" else ():
            if _cuts_at_one_half(op, loss.logits, ctx):
                yield Problem(
                    op,
                    "a metric cuts logits at 0.5, as if they were probabilities",
                    "the classes part at 0: give the metric a threshold of 0, or apply a sigmoid",
                    {"logits": loss.given_logits},
                    cause=(__name__, loss.op.node),
                )
        # With labels in the logits' place too, the arguments are swapped.
        if loss.kind != "sparse" and all(
            ctx.origins[v].is_prediction for v in loss.operands.values()
        ):
            producers = flow.producers(loss.given_labels)
            if all(is_layer_output(producer) for producer in producers):
                squash = "tf.sigmoid" if loss.kind == "sigmoid" else "tf.nn.softmax"
                yield Problem(
                    loss.op,
                    "the loss wants probabilities as labels but gets raw scores",
                    "turn the scores into probabilities first",
                    loss.operands,
                    rewrites=[Rewrite(f"{squash}(labels)", loss.given_labels)],
                    cause=producers[0].node,
                )


def check_keras(loss: KerasLoss) -> Iterator[KerasProblem]:
    if loss.kind and loss.activation == "scores" and not loss.from_logits:
        squash = "sigmoid" if loss.kind == "sigmoid" else "softmax"
        yield KerasProblem(
            loss.loss_line,
            f"{loss.name} expects probabilities, but the last layer gives raw scores",
            f"pass from_logits=True to the loss, or give the last layer a {squash}",
        )


def _cuts_at_one_half(op: OpResult, logits: Value, ctx: RuleContext) -> bool:
    if op.type not in ("Greater", "GreaterEqual", "Round"):
        return False
    scores, *limits = (flow.producers(value) for value in op.inputs)
    is_half = all(source.outputs[0].scalar == 0.5 for limit in limits for source in limit)
    return is_half and scores == flow.producers(logits) and all(map(is_layer_output, scores))


def _is_clipped_below_one(log: OpResult) -> bool:
    """Returns whether the library call that takes a logarithm first clips at 1 - epsilon."""
    call = log.call_site.call
    ops = upstream([log], lambda op: (v for v in op.inputs if v.op.call_site.call == call))
    clips = (op for op in ops if op.type in ("ClipByValue", "Minimum"))
    return any(0.999 < (op.inputs[-1].scalar or 0) < 1 for op in clips)


def _is_cut_at_one(op: OpResult, ctx: RuleContext) -> bool:
    """Returns whether a ReLU is clipped at 1, as Keras clips what it takes for a probability."""
    uses = ctx.uses(op.outputs[0], kinds.REARRANGEMENTS) if op.type == "Relu" else ()
    return any(user.type in ("ClipByValue", "Minimum") for user, _ in uses)
