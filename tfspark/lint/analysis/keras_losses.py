"""Describes one call of a Keras loss, for the rules that compare it with the model's last layer.

The graph cannot show all of this: Keras refuses some shapes before it makes any op, and its
cross-entropies reach behind a softmax or a sigmoid for the logits.
"""

from dataclasses import dataclass
from typing import Literal

from tfspark.tracebacks import SourceLine

Kind = Literal["sparse", "dense", "sigmoid"]
Activation = Literal["softmax", "sigmoid", "scores"]  # scores are certainly no probabilities

# The function and the class of each kind of cross-entropy.
NAMES: dict[Kind, tuple[str, str]] = {
    "sparse": ("sparse_categorical_crossentropy", "SparseCategoricalCrossentropy"),
    "dense": ("categorical_crossentropy", "CategoricalCrossentropy"),
    "sigmoid": ("binary_crossentropy", "BinaryCrossentropy"),
}


@dataclass(frozen=True)
class KerasLoss:
    """The shapes are those of one record."""

    kind: Kind | None  # None for a loss that is no cross-entropy
    from_logits: bool
    labels: tuple[int, ...]
    outputs: tuple[int, ...]
    activation: Activation | None
    loss_line: SourceLine
    layer_line: SourceLine
    softmax_axis: int | None = None  # of a last ``Softmax`` layer, counting the batch axis as 0
    is_refused: bool = False  # Keras raised a shape error in this call

    @property
    def name(self) -> str:
        return NAMES[self.kind][0] if self.kind else "the loss"

    @property
    def units(self) -> int:
        return self.outputs[-1] if self.outputs else 1

    @property
    def has_one_label(self) -> bool:
        """Whether the labels have one number for each row of outputs."""
        return self.labels in (self.outputs[:-1], (*self.outputs[:-1], 1))

    @property
    def details(self) -> tuple[str, str]:
        outputs, labels = (
            f"[{', '.join(map(str, ('N', *dims)))}]" for dims in (self.outputs, self.labels)
        )
        width = max(len(outputs), len(labels))
        return (
            f"outputs: {outputs:{width}}  made at {self.layer_line.place}",
            f"labels:  {labels:{width}}  given to the loss at {self.loss_line.place}",
        )
