"""Finds the cross-entropies in a graph, and the tensors that the user passed to each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis.origins import NOTHING, Origins, data_inputs

_POSITIVE_PART = {"Maximum", "Relu", "Select", "SelectV2"}


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """A cross-entropy. ``logits`` and ``labels`` are the op's inputs, after any library reshape."""

    kind: Literal["sparse", "dense", "sigmoid"]
    op: OpResult
    logits: Value
    labels: Value
    origins: Origins

    @cached_property
    def given_logits(self) -> Value:
        return self._as_given(self.logits)

    @cached_property
    def given_labels(self) -> Value:
        return self._as_given(self.labels)

    @property
    def operands(self) -> dict[str, Value]:
        return {"logits": self.given_logits, "labels": self.given_labels}

    def _as_given(self, value: Value) -> Value:
        call = self.op.call_site.call
        while value.op.call_site.call == call and _is_preparation(value.op):
            sources = data_inputs(value.op)
            value = next((s for s in sources if self.origins[s] != NOTHING), sources[0])
        return value


def _is_preparation(op: OpResult) -> bool:
    """Returns whether a loss function may apply this op to its arguments; it has no layers."""
    elementwise = kinds.REARRANGEMENTS | kinds.BROADCASTS | {"ClipByValue", "Log", "Neg"}
    return op.type in elementwise and bool(op.inputs)


def cross_entropies(
    ops: Sequence[OpResult], consumers: Mapping[Value, list[OpResult]], origins: Origins
) -> Iterator[CrossEntropy]:
    for op in ops:
        if op.type == kinds.SPARSE_CROSS_ENTROPY:
            yield CrossEntropy("sparse", op, op.inputs[0], op.inputs[1], origins)
        elif op.type == kinds.DENSE_CROSS_ENTROPY:
            yield CrossEntropy("dense", op, op.inputs[0], op.inputs[1], origins)
        elif op.type == "Mul":
            for logits, labels in (op.inputs, op.inputs[::-1]):
                if _is_sigmoid_product(op, logits, consumers):
                    yield CrossEntropy("sigmoid", op, logits, labels, origins)
                    break


def _is_sigmoid_product(
    product: OpResult, x: Value, consumers: Mapping[Value, list[OpResult]]
) -> bool:
    """Sigmoid cross-entropy has no op. It is ``max(x, 0) - x * z + log1p(exp(-|x|))``.

    The weighted kind is ``(1 - z) * x + w * (log1p(exp(-|x|)) + relu(-x))``.
    """
    for user in consumers.get(product.outputs[0], ()):
        if user.type == "Sub" and user.inputs[1].op is product:
            other = user.inputs[0].op
            if other.type in _POSITIVE_PART and x in other.inputs:
                return True
        elif user.type in kinds.ADDITIONS and _feeds(x, ("Abs", "Neg", "Exp", "Log1p"), consumers):
            return True
    return False


def _feeds(value: Value, chain: Sequence[str], consumers: Mapping[Value, list[OpResult]]) -> bool:
    return not chain or any(
        user.type == chain[0] and _feeds(user.outputs[0], chain[1:], consumers)
        for user in consumers.get(value, ())
    )
