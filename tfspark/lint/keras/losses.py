"""Describes a call of one of Keras's own losses, and asks the rules about it."""

from collections.abc import Collection
from typing import Any, NamedTuple

import tensorflow as tf

from tfspark.graph.symbolic.values import known
from tfspark.lint.analysis.keras_losses import NAMES, Activation, KerasLoss
from tfspark.lint.findings import Finding, finding_at
from tfspark.lint.rules import RULES
from tfspark.lint.suppression import is_silenced
from tfspark.tracebacks import SourceLine

SQUASHES: dict[str, Activation] = {"Sigmoid": "sigmoid", "Softmax": "softmax"}  # by op type

_KINDS = {function: kind for kind, (function, _) in NAMES.items()}


class LossCall(NamedTuple):
    loss: Any
    labels: Any
    outputs: Any

    @property
    def is_on_batches(self) -> bool:
        """Whether the loss gets rows of outputs, and as many rows of labels."""
        if not all(isinstance(tensor, tf.Tensor) and tensor.shape.rank for tensor in self[1:]):
            return False
        return self.outputs.shape.rank > 1 and self.labels.shape[0] == self.outputs.shape[0]

    def described(
        self, loss_line: SourceLine, layer_line: SourceLine, activation: Activation | None
    ) -> KerasLoss | None:
        """Returns None unless the loss is Keras's own, and gets two batches of known shape."""
        function = getattr(self.loss, "fn", None)
        is_keras = getattr(function, "__module__", "").startswith(("keras.", "tf_keras."))
        if not is_keras or not all(isinstance(tensor, tf.Tensor) for tensor in self[1:]):
            return None
        labels, outputs = (known(t.shape[1:]) if t.shape.rank else None for t in self[1:])
        kind = _KINDS.get(getattr(function, "__name__", ""))
        config = self.loss.get_config() if kind else {}
        if labels is None or outputs is None or config.get("axis", -1) != -1:
            return None
        from_logits = bool(config.get("from_logits"))
        return KerasLoss(
            kind, from_logits, tuple(labels), tuple(outputs), activation, loss_line, layer_line
        )


def loss_findings(loss: KerasLoss, ignore: Collection[str]) -> list[Finding] | None:
    """Returns what the first rule to object says, unless it is silenced. None if none objects."""
    for code, rule in RULES.items():
        for problem in rule.check_keras(loss) if hasattr(rule, "check_keras") else ():
            what = (code, problem.severity, problem.message, problem.help)
            finding = finding_at(problem.line, *what, loss.details, problem.edits)
            return [] if is_silenced(code, problem.line, ignore) else [finding]
    return None
