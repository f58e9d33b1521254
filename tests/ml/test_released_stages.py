"""What tfspark 0.1.0 saved opens whole, and gives Keras's answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from pyspark.ml import Pipeline, PipelineModel

from tests.ml import released_stages as released
from tests.ml import released_with_batch_norm as later
from tests.ml.released_stages import BATCH, EPOCHS, LABELS, NUMBERS, TOWNS
from tfspark import KerasEstimator, KerasTransformer

STORED = Path(__file__).parent / "released-0.1.0"
LATER = Path(__file__).parent / "released-45f1fbc"
FEATURES = [tf.constant(NUMBERS), tf.constant(TOWNS[:, None])]


def assert_close(found, expected):
    assert len(found) == len(expected) > 0
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


def test_a_fitted_pipeline_has_its_graph_weights_table_history_and_params(sc, tmp_path):
    model = released.keras_model()
    history = model.fit(FEATURES, LABELS, BATCH, EPOCHS, shuffle=False, verbose=0).history
    logits = model.predict(FEATURES, verbose=0)
    fitted = PipelineModel.load(str(STORED / "fitted"))
    rows, stage = fitted.transform(released.frame()).collect(), fitted.stages[-1]
    assert_close([row.rawPrediction.toArray() for row in rows], logits)
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_close([row.chance.toArray() for row in rows], softmax)
    assert [row.prediction for row in rows] == list(logits.argmax(1))
    assert_close(stage.getWeights(), model.get_weights())
    for name, values in history.items():
        assert [epoch[name] for epoch in stage.history.epochs] == pytest.approx(values, 1e-4)
    assert stage.history.timing["compute"] > 0

    stage.save(str(tmp_path / "again"))
    (before,) = (STORED / "fitted").glob("stages/1_*/metadata/part-*")
    (after,) = (tmp_path / "again").glob("metadata/part-*")
    before, after = (json.loads(path.read_text())["tfspark"] for path in (before, after))
    assert {key: after[key] for key in before} == before


def test_an_unfitted_pipeline_has_its_model_optimizer_state_and_params(sc):
    estimator = Pipeline.load(str(STORED / "unfitted")).getStages()[-1]
    model = released.keras_model()
    assert_close(estimator.model.get_weights(), model.get_weights())
    assert_close(estimator.model.optimizer.variables, model.optimizer.variables)
    assert estimator.getFeaturesCols() == ["numbers", "town"]
    assert (estimator.getEpochs(), estimator.getProbabilityCol()) == (EPOCHS, "chance")


@pytest.fixture(scope="module")
def fitted_by_keras():
    model, kept = later.keras_model(), ~later.HELD
    model.optimizer.learning_rate = later.PARAMS["learningRate"]
    train, held = (
        (tf.constant(later.WORDS[rows]), later.LABELS[rows], later.WEIGHTS[rows])
        for rows in (kept, later.HELD)
    )
    options = {"validation_data": held, "shuffle": False, "verbose": 0}
    history = model.fit(*train[:2], 8, 2, sample_weight=train[2], **options).history
    return model, history


def test_a_fitted_stage_has_its_vocabulary_statistics_and_params(sc, fitted_by_keras):
    model, history = fitted_by_keras
    stage = KerasTransformer.load(str(LATER / "fitted"))
    scored, chances = stage.transform(later.frame()), model(tf.constant(later.WORDS))[:, 0]
    assert scored.columns[4:] == ["probability", "class"]
    rows = scored.collect()
    assert_close([row.probability[1] for row in rows], chances)
    assert [row["class"] for row in rows] == list(np.round(chances))
    assert_close(stage.getWeights(), model.get_weights())
    assert stage.getPredictionBatchSize() == 5
    for name, values in history.items():
        assert stage.history.history[name] == pytest.approx(values, 1e-4)


def test_an_estimator_has_its_vocabulary_and_params_and_fits_as_keras_does(sc, fitted_by_keras):
    estimator = KerasEstimator.load(str(LATER / "estimator"))
    assert {name: estimator.getOrDefault(name) for name in later.PARAMS} == later.PARAMS
    assert estimator.model.layers[0].get_vocabulary()[1:] == later.VOCABULARY
    # It was saved before syncBatchNorm existed, and takes that param's default.
    fitted = estimator.setNumWorkers(2).fit(later.frame())
    assert_close(fitted.getWeights(), fitted_by_keras[0].get_weights())
