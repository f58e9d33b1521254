"""What tfspark 0.1.0 wrote opens whole, and resumes to the result of one uninterrupted process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.data.batches import planned_batches
from tests.frontends.keras.twins import assert_same_variables
from tests.harness import assert_same, classifier, in_one_process, values
from tests.train import idle_weight_runs
from tests.train.released_runs import (
    ARRAYS,
    BATCH,
    CHECKPOINT_TRIGGER,
    HELD_OUT,
    RATE,
    SAVED_STEP,
    SEED,
    graph_optimizer,
    keras_model,
    keras_optimizer,
    until,
)
from tfspark import MaxEpoch, MaxIteration, TrainSummary, ValidationSummary
from tfspark.data.sampler import BatchSampler
from tfspark.train import checkpoint_format

RELEASED = Path(__file__).parent / "released-0.1.0"
PLAN = BatchSampler(40, BATCH, 1, seed=SEED)
BATCHES = [batch for epoch in range(4) for batch in planned_batches(PLAN, epoch)]

pytestmark = pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")


def by_tensorflow(steps):
    return in_one_process(
        classifier, ARRAYS, BATCHES[:steps], tf.train.AdamOptimizer(RATE).minimize
    )


def loss_of(weights, features, labels):
    logits = np.tanh(features @ weights["body/w"] + weights["body/b"]) @ weights["head/w"]
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])


def resumed_graph(sc):
    optimizer = graph_optimizer(sc, seed=SEED + 1)  # the checkpoint's seed replaces this one
    optimizer.load_checkpoint(RELEASED / "graph")
    return optimizer


def test_adam_resumes_in_mid_epoch(sc):
    optimizer = resumed_graph(sc)
    assert_same(values(optimizer.sess), by_tensorflow(SAVED_STEP))
    epochs = optimizer.optimize(MaxEpoch(4)).epochs
    assert [(epoch["epoch"], epoch["records"]) for epoch in epochs] == [(3, 8), (4, 40)]
    assert_same(values(optimizer.sess), by_tensorflow(12))


def test_early_stopping_remembers_its_validations_and_best_weights(sc):
    losses = {step: loss_of(by_tensorflow(step), *HELD_OUT) for step in range(2, 13, 2)}
    assert min(losses, key=losses.get) == 2
    optimizer = resumed_graph(sc)
    epochs = optimizer.optimize(until(100), CHECKPOINT_TRIGGER).epochs
    assert [epoch["records"] for epoch in epochs] == [8, 40]  # five validations after step 2
    assert epochs[-1]["Loss"] == pytest.approx(losses[12], abs=1e-4)
    assert_same(values(optimizer.sess), by_tensorflow(2))


def test_a_keras_model_resumes_with_its_optimizer_and_its_epochs_metrics(sc):
    ours, theirs = keras_model(SEED + 1), keras_model(SEED)
    optimizer = keras_optimizer(ours)
    optimizer.load_checkpoint(RELEASED / "keras")
    epochs = optimizer.optimize(MaxIteration(12)).epochs
    fitted = theirs.fit(*ARRAYS, BATCH, 4, verbose=0, validation_data=HELD_OUT, shuffle=False)
    assert_same_variables(ours.weights, theirs.weights)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables)
    for name in ("accuracy", "val_accuracy", "val_loss"):
        assert [epoch[name] for epoch in epochs] == pytest.approx(
            fitted.history[name][2:], abs=1e-4
        )


@pytest.mark.parametrize("kind", idle_weight_runs.KINDS)
def test_a_keras_model_with_a_weight_that_gets_no_gradient_resumes_as_fit(sc, kind):
    ours, theirs = idle_weight_runs.model_of(kind), idle_weight_runs.model_of(kind)
    optimizer = idle_weight_runs.optimizer_for(ours)
    optimizer.load_checkpoint(RELEASED.with_name("released-45f1fbc-idle") / kind)
    optimizer.optimize(MaxEpoch(2))
    theirs.fit(idle_weight_runs.X, idle_weight_runs.Y, 16, 2, verbose=0, shuffle=False)
    assert_same_variables(ours.weights, theirs.weights)


def test_summaries_are_read_and_added_to_under_any_folder_name(sc, tmp_path):
    logs = tmp_path / "layers=[64, 32] 日本?*"
    shutil.copytree(RELEASED / "summaries", logs / "app [1]")
    training, validation = TrainSummary(logs, "app [1]"), ValidationSummary(logs, "app [1]")
    optimizer = resumed_graph(sc)
    optimizer.set_train_summary(training)
    optimizer.set_val_summary(validation)
    optimizer.optimize(MaxIteration(10), CHECKPOINT_TRIGGER)
    weights = [by_tensorflow(steps) for steps in range(11)]
    expected = [
        (step + 1, loss_of(weights[step], *(array[BATCHES[step]] for array in ARRAYS)))
        for step in range(10)
    ]
    np.testing.assert_allclose(np.array(training.read_scalar("Loss"))[:, :2], expected, atol=1e-4)
    expected = [(step, loss_of(weights[step], *HELD_OUT)) for step in range(2, 11, 2)]
    np.testing.assert_allclose(np.array(validation.read_scalar("Loss"))[:, :2], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["graph", "keras"])
def test_writing_what_was_read_gives_the_same_manifest(name, tmp_path):
    folder = RELEASED / name / f"run-1/step-{SAVED_STEP}"
    manifests = [checkpoint_format.write(tmp_path, *checkpoint_format.read(folder))]
    manifests.append((folder / "manifest.json").read_bytes())
    found, expected = (json.loads(manifest)["content"] for manifest in manifests)
    assert found.pop("files").keys() == expected.pop("files").keys()
    assert found == expected
