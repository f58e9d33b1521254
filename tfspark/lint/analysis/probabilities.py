"""Tells probabilities from raw scores, and recognises normalisations that are written out."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.axis_labels import reduced_axes
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis import flow
from tfspark.lint.analysis.origins import Origins

_EPSILON = 0.01  # a constant up to this size only keeps a logarithm finite
_SIGNED = {"BiasAdd", "Elu", "FusedBatchNormV3", "LeakyRelu", "LogSoftmax", "Selu", "Tanh"}
_LAYERS = kinds.MATMULS | {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Einsum"}
CLIPS = {"ClipByValue", "Maximum", "Minimum"}


class Softmax(NamedTuple):
    op: OpResult
    scores: Value
    axes: set[int]


class LogLikelihood(NamedTuple):
    """A hand-written log loss: ``op`` weighs or picks the output of ``log`` by ``labels``."""

    log: OpResult
    op: OpResult
    logarithm: Value
    labels: Value
    producers: list[OpResult]  # these made the argument of ``log``


def as_softmax(op: OpResult) -> Softmax | None:
    """Returns the softmax that an op computes, also as ``exp(x) / reduce_sum(exp(x))``."""
    if op.type in kinds.SOFTMAXES and op.inputs[0].dims:
        return Softmax(op, op.inputs[0], {len(op.inputs[0].dims) - 1})
    if op.type in kinds.DIVISIONS and op.inputs[0].op.type == "Exp":
        scores, total = op.inputs[0].op.inputs[0], flow.root(op.inputs[1]).op
        if total.type == "Sum" and total.inputs[0].op.type == "Exp":
            axes = reduced_axes(total)
            if axes and total.inputs[0].op.inputs[0] is scores:
                return Softmax(op, scores, axes)
    return None


def is_probability(op: OpResult) -> bool:
    """Returns whether an op is a sigmoid or a softmax, built in or written out."""
    if op.type == "Exp":
        return op.inputs[0].op.type == "LogSoftmax"
    return op.type != "LogSoftmax" and scores_of(op) is not None


def scores_of(op: OpResult) -> Value | None:
    """Returns the input of a sigmoid or a softmax, or None for another op."""
    if softmax := as_softmax(op):
        return softmax.scores
    if op.type == "Sigmoid":
        return op.inputs[0]
    if op.type in kinds.DIVISIONS and op.inputs[0].scalar == 1:
        total = op.inputs[1].op  # 1 / (1 + exp(-x))
        if total.type in kinds.ADDITIONS and any(value.scalar == 1 for value in total.inputs):
            powers = (value.op.inputs[0] for value in total.inputs if value.op.type == "Exp")
            return next((power.op.inputs[0] for power in powers if power.op.type == "Neg"), None)
    return None


def unit_length_axes(op: OpResult) -> set[int] | None:
    """Returns the axes of an ``l2_normalize``: ``x * rsqrt(max(sum(square(x)), epsilon))``."""
    if op.type != "Mul" or op.inputs[1].op.type != "Rsqrt":
        return None
    floor = op.inputs[1].op.inputs[0].op
    total = floor.inputs[0].op if floor.type == "Maximum" else floor
    if total.type != "Sum" or total.inputs[0].op.type != "Square":
        return None
    return reduced_axes(total) if total.inputs[0].op.inputs[0] is op.inputs[0] else None


def as_norm(root: OpResult) -> tuple[Value, set[int]] | None:
    """Returns the vectors and the axes, if a square root is that of a sum of squares."""
    total = root.inputs[0].op
    if total.type in kinds.ADDITIONS | {"Maximum"}:  # an epsilon keeps the gradient finite
        total = max((value.op for value in total.inputs), key=lambda op: op.type == "Sum")
    squares = total.inputs[0].op if total.type == "Sum" else total
    is_squared = squares.type in ("Mul", "Square") and len(set(squares.inputs)) == 1
    is_squared |= squares.type == "Pow" and squares.inputs[1].scalar == 2
    is_norm = total.type == "Sum" and is_squared
    return (squares.inputs[0], reduced_axes(total) or set()) if is_norm else None


def share_axes(op: OpResult, by: Set[str] = kinds.DIVISIONS, of: str = "Sum") -> set[int] | None:
    """Returns the axes of an ``x / sum(x)``, or of the like with other ops; else None."""
    total = flow.root(op.inputs[1]).op if op.type in by else None
    if total is None or total.type != of or total.inputs[0] is not op.inputs[0]:
        return None
    return reduced_axes(total)


def log_share_axes(op: OpResult) -> set[int] | None:
    """Returns the axes of an ``x - logsumexp(x)``, or None for another op."""
    offset = flow.root(op.inputs[1]).op if op.type == "Sub" else None
    if offset is not None and offset.type in kinds.ADDITIONS:  # it adds the maximum back
        offset = offset.inputs[0].op
    if offset is None or offset.type != "Log" or (total := offset.inputs[0].op).type != "Sum":
        return None
    power = total.inputs[0].op
    if power.type != "Exp" or op.inputs[0] not in (*power.inputs, *power.inputs[0].op.inputs[:1]):
        return None
    return reduced_axes(total)


def is_layer_output(op: OpResult) -> bool:
    """Returns whether an op ends a layer that has no activation, or one that keeps the sign."""
    if op.type in _SIGNED:
        return True
    sources = [flow.root(value).op for value in op.inputs]
    if op.type in kinds.ADDITIONS:
        return any(source.type in _LAYERS and is_layer_output(source) for source in sources)
    # Probabilities times a matrix that a constraint keeps stochastic are probabilities again.
    return (
        op.type in _LAYERS
        and any(source.type in kinds.VARIABLES for source in sources)
        and not any(map(is_probability, sources))
    )


def probability_producers(value: Value, origins: Origins) -> list[OpResult]:
    """Returns the ops that made a logarithm's argument, behind clips, ``1 - p`` and ``p / sum``."""

    def further(op: OpResult) -> Sequence[Value]:
        if as_softmax(op):
            return ()
        if op.type in kinds.DIVISIONS:
            if origins[op.inputs[0]].is_label:
                return op.inputs[1:]  # the ratio in a KL divergence
            return op.inputs[:1] if share_axes(op) else ()
        value = origins.varying_operand(op)
        if value is None:
            return ()
        if op.type in CLIPS:
            return [value]
        if op.type in kinds.ADDITIONS or op.type == "Sub":
            constant = flow.other_operand(op, value).scalar
            complement = op.type == "Sub" and value is op.inputs[1]
            if constant is not None and abs(constant - complement) <= _EPSILON:
                return [value]
        return ()

    return flow.producers(value, further)
