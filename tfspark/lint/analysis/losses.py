"""Finds the cross-entropies in a trace, and what the user passed to each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tfspark.lint import op_kinds as kinds
from tfspark.lint.analysis.origins import NOTHING, Origins, data_inputs
from tfspark.lint.infer.values import Step, Value

_POSITIVE_PART = {"Maximum", "Relu", "Select", "SelectV2"}


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """``logits`` and ``labels`` are the op's own inputs, after the library has reshaped them."""

    kind: Literal["sparse", "dense", "sigmoid"]
    step: Step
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
        call = self.step.maker.call
        while value.step.maker.call == call and _is_preparation(value.step):
            sources = data_inputs(value.step)
            value = next((s for s in sources if self.origins[s] != NOTHING), sources[0])
        return value


def _is_preparation(step: Step) -> bool:
    """A loss function reshapes, casts, smooths, clips and takes logs; it has no layers."""
    elementwise = kinds.REARRANGEMENTS | kinds.BROADCASTS | {"ClipByValue", "Log", "Neg"}
    return step.op in elementwise and bool(step.inputs)


def cross_entropies(
    steps: Sequence[Step], consumers: Mapping[Value, list[Step]], origins: Origins
) -> Iterator[CrossEntropy]:
    for step in steps:
        if step.op == kinds.SPARSE_CROSS_ENTROPY:
            yield CrossEntropy("sparse", step, step.inputs[0], step.inputs[1], origins)
        elif step.op == kinds.DENSE_CROSS_ENTROPY:
            yield CrossEntropy("dense", step, step.inputs[0], step.inputs[1], origins)
        elif step.op == "Mul":
            for logits, labels in (step.inputs, step.inputs[::-1]):
                if _is_sigmoid_product(step, logits, consumers):
                    yield CrossEntropy("sigmoid", step, logits, labels, origins)
                    break


def _is_sigmoid_product(product: Step, x: Value, consumers: Mapping[Value, list[Step]]) -> bool:
    """Sigmoid cross-entropy has no op. It is ``max(x, 0) - x * z + log1p(exp(-|x|))``.

    The weighted kind is ``(1 - z) * x + w * (log1p(exp(-|x|)) + relu(-x))``.
    """
    for user in consumers.get(product.outputs[0], ()):
        if user.op == "Sub" and user.inputs[1].step is product:
            other = user.inputs[0].step
            if other.op in _POSITIVE_PART and x in other.inputs:
                return True
        elif user.op in kinds.ADDITIONS and _feeds(x, ("Abs", "Neg", "Exp", "Log1p"), consumers):
            return True
    return False


def _feeds(value: Value, chain: Sequence[str], consumers: Mapping[Value, list[Step]]) -> bool:
    return not chain or any(
        user.op == chain[0] and _feeds(user.outputs[0], chain[1:], consumers)
        for user in consumers.get(value, ())
    )
