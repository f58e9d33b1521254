"""Everything besides the weights that one ``optimize()`` hands to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tfspark.training_progress import TrainingProgress

Values = Mapping[str, np.ndarray]
#: For a variable, each rule that makes its ids: a digest of the settings, and a title for messages.
IdRules = Mapping[str, Sequence[Sequence[str]]]


@dataclass(frozen=True)
class TrainingState:
    seed: int
    position: TrainingProgress = field(default_factory=TrainingProgress)
    optimizer: Values = field(default_factory=dict)
    # What ``position.epoch_steps`` refers to: the record count, the batch size, whether shuffled,
    # and the count of each bucket if there are any.
    batching: tuple[int, ...] | None = None
    # The weights that EarlyStopping may restore, and the step after which they were taken.
    best: Values = field(default_factory=dict)
    best_step: int | None = None
    # Vocabularies and the like; see ``Preprocessing``. None if they are not known.
    preprocessing: Values | None = None
    id_rules: IdRules | None = None  # None if they are not known
    # What each variable of a Keras optimizer is for; see ``slot_names``.
    slot_names: Mapping[str, str] = field(default_factory=dict)
    fingerprint: int | None = None  # of the records that were trained on last

    def at(self, **counters: Any) -> Self:
        """The same state, with these fields of ``position`` changed."""
        return replace(self, position=replace(self.position, **counters))

    def at_new_call(self) -> Self:
        """The same state, in which early stopping counts from here."""
        return replace(self.at(call_start=self.position.steps), best={}, best_step=None)

    def after_epochs(self, epochs: int, steps_per_epoch: int) -> Self:
        """The same state, with the counters at the start of a later epoch."""
        now = self.position
        steps = now.steps - now.epoch_steps + epochs * steps_per_epoch
        later = self.at(steps=steps, epochs=now.epochs + epochs, call_start=steps)
        return later.at(epoch_steps=0, epoch_loss_sum=0.0)
