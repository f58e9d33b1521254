"""A norm that is drawn towards 1 runs over only the height or the width of an image.

A gradient penalty needs the length of each image's whole gradient. `axis=1` is right only for flat
records.

Bad:
    penalty = tf.square(tf.sqrt(tf.reduce_sum(slopes**2, axis=1)) - 1)  # slopes [N, H, W, C]

Good:
    penalty = tf.square(tf.sqrt(tf.reduce_sum(slopes**2, axis=[1, 2, 3])) - 1)
"""

from collections.abc import Iterator

from tfspark.graph import op_types as kinds
from tfspark.lint.analysis.probabilities import as_norm
from tfspark.lint.analysis.rule_context import RuleContext
from tfspark.lint.rules.problem import Problem

_PASSING = kinds.REARRANGEMENTS | {"Select", "SelectV2"}  # tf.norm selects 0 for a sum of 0
_MOST_CHANNELS = 4  # a shorter axis may hold a field of unit vectors, with the channels first


def check(ctx: RuleContext) -> Iterator[Problem]:
    for op in ctx.of_type(["Sqrt"]):
        for images, axes in filter(None, [as_norm(op)]):
            spatial = {
                at for at, n in enumerate(images.dims[:-1]) if at and (n or 0) > _MOST_CHANNELS
            }
            is_partial = axes <= spatial and any(size != 1 for size in op.outputs[0].dims[1:])
            uses = ctx.uses(op.outputs[0], _PASSING)
            gaps = (user for user, _ in uses if user.type in kinds.DIFFERENCES)
            is_penalty = any(value.scalar == 1 for gap in gaps for value in gap.inputs)
            if len(images.dims) > 3 and is_partial and is_penalty and ctx.origins[images].learned:
                message = "the norm runs along lines of pixels, not over each whole image"
                advice = "sum over every axis but the batch"
                yield Problem(op, message, advice, {"input": images, "result": op.outputs[0]})
