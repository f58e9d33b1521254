"""A Keras that has lost a name which tfspark relies on is refused, and never misread."""

import keras
import pytest

from tests.frontends.keras.twins import mlp
from tests.harness import classification
from tests.worker.team import Job, train_keras
from tfspark import TrainingError
from tfspark.frontends.keras.adapters import adapter_for

JOB = Job.of(classification(8), workers=1)


def test_a_private_attribute_that_is_gone():
    model = mlp()
    del model._initial_epoch
    with pytest.raises(TrainingError, match=r"no attribute _initial_epoch.*upgrade tfspark"):
        adapter_for(model).restored_epoch(1)


def test_a_step_that_no_longer_calls_a_replaced_method(monkeypatch):
    (trainer,) = (kind for kind in keras.Model.__mro__ if "_compute_loss" in vars(kind))

    def compute_loss(self, x, y, y_pred, sample_weight, training):
        return trainer.compute_loss(self, x, y, y_pred, sample_weight)

    monkeypatch.setattr(trainer, "_compute_loss", compute_loss)
    with pytest.raises(TrainingError, match="train_step calls no compute_loss"):
        train_keras(mlp(), JOB)
