"""Everything besides the weights that one ``optimize()`` hands to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
