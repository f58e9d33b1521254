"""What ``from_keras`` adds to training a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.data.dataset import TFDataset
from tfspark.data.spool import VALIDATION
from tfspark.errors import TrainingError
from tfspark.program.home import Home
from tfspark.program.keras.flavours import flavour_of
from tfspark.program.keras.translation import Translation
from tfspark.program.model import Checks, Model
from tfspark.train.setup import validated


class KerasTraining:
    def __init__(
        self, model: Any, records: TFDataset, sample_weight: str | None, own_optimizer: bool
    ) -> None:
        self._flavour, self._records, self._own_optimizer = (
            flavour_of(model),
            records,
            own_optimizer,
        )
        rows = records._fixed_rows()
        self.translation = Translation(self._flavour, records._layout, rows, sample_weight)
        self.home: Home = self.translation.bench

    def model(
        self, metrics: Any, class_weight: Mapping[int, float] | None, workers: int | None
    ) -> Model:
        if workers != 1:
            self._refuse_sums()
        checks = Checks()
        if metrics or VALIDATION in self._records._splits:
            checks = validated(self.translation.checks(metrics, prefix="val_"), self._records)
        return self.translation.training(checks, class_weight, self._own_optimizer)

    def finish(self) -> None:
        """As at the end of ``fit``, an optimizer with ``use_ema`` puts its averages in place."""
        optimizer = self._flavour.optimizer
        if self._own_optimizer and getattr(optimizer, "use_ema", False):
            optimizer.finalize_variable_values(self._flavour.model.trainable_weights)

    def _refuse_sums(self) -> None:
        for loss in tf.nest.flatten(getattr(self._flavour.model, "loss", None)):
            if (reduction := getattr(loss, "reduction", "mean")) in ("sum", "none", None):
                raise TrainingError(
                    f"the loss {loss.name!r} has reduction={reduction!r}, but workers' gradients "
                    "are averaged; use the default reduction, or num_workers=1"
                )
