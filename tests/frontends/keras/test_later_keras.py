"""A Keras that has lost a name which tfspark relies on is refused, and never misread."""

import keras
import pytest
import tf_keras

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


def test_a_step_that_no_longer_calls_compute_metrics(monkeypatch):
    trainer = next(kind for kind in keras.Model.__mro__ if "train_step" in vars(kind))

    def train_step(self, data):
        self.compute_loss(*data, self(data[0]), None)
        return self.get_metrics_result()

    monkeypatch.setattr(trainer, "train_step", train_step)
    with pytest.raises(TrainingError, match="train_step calls no compute_metrics"):
        train_keras(mlp(), JOB)


def test_loss_trackers_that_are_made_outside_build():
    model = mlp()
    with (
        pytest.raises(TrainingError, match="makes its trackers outside build"),
        adapter_for(model).weighting_output_losses(lambda: 8),
    ):
        model._compile_loss.metrics.append(keras.metrics.Mean())


def test_a_seed_generator_whose_state_has_another_name():
    model = keras.Sequential([keras.layers.Dropout(0.5)])
    model.layers[0].seed_generator.state = keras.Variable([0, 0], name="counter")
    with pytest.raises(TrainingError, match="SeedGenerator has another name"):
        adapter_for(model)


def test_a_learning_rate_of_tf_keras_that_has_moved():
    model = mlp("adam", tf_keras)
    del model.optimizer._learning_rate
    with pytest.raises(TrainingError, match="no attribute _learning_rate"):
        adapter_for(model).rate()
