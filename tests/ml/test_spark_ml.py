import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import SparkSession

from tests.frontends.keras.twins import BATCH, locally, mlp, twins
from tests.harness import classification
from tfspark import DataError, KerasEstimator, KerasTransformer, TFSparkError

X, Y = DATA = classification(60)
STORED = Path(__file__).parent / "stages-v1"
QUIET = {"batchSize": BATCH, "shuffle": False, "progress": False}


@pytest.fixture
def frame(sc):
    rows = np.column_stack([X, Y, np.arange(60) % 2]).tolist()
    columns = [*"abcd", "label", "fold"]
    return SparkSession.builder.getOrCreate().createDataFrame(rows, columns).coalesce(2)


def assembler():
    return VectorAssembler(inputCols=list("abcd"), outputCol="features")


def test_a_pipeline_fits_as_keras_does_and_is_saved_whole(frame, tmp_path):
    ours, theirs = twins(lambda: mlp(keras.optimizers.Adam(0.05)))
    before = ours.get_weights()
    estimator = KerasEstimator(ours, **QUIET).setEpochs(2).setProbabilityCol("p")
    Pipeline(stages=[assembler(), estimator]).save(str(tmp_path / "unfitted"))
    fitted = Pipeline.load(str(tmp_path / "unfitted")).fit(frame)
    estimator.fit(assembler().transform(frame))
    np.testing.assert_equal(ours.get_weights(), before)
    assert ours.optimizer.iterations.numpy() == 0

    fitted.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))
    history = locally(theirs, DATA)
    expected, rows = theirs.predict(X, verbose=0), loaded.transform(frame).collect()
    np.testing.assert_allclose([row.p.toArray() for row in rows], expected, atol=1e-4)
    assert [row.prediction for row in rows] == list(expected.argmax(1))
    stage = loaded.stages[-1]
    assert [epoch["loss"] for epoch in stage.history.epochs] == pytest.approx(history["loss"], 1e-4)
    for own, other in zip(stage.getWeights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


def test_cross_validation_picks_the_rate_that_learns(frame, tmp_path):
    estimator = KerasEstimator(
        mlp("adam"), featuresCols=list("abcd"), epochs=6, numWorkers=2, **QUIET
    )
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.learningRate, [0.0, 0.1]).build(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
    )
    tuned = validator.fit(frame.withColumn("fold", frame.fold.cast("int")))
    assert tuned.avgMetrics[1] < 0.7 * tuned.avgMetrics[0]
    tuned.save(str(tmp_path / "tuned"))
    loaded = CrossValidatorModel.load(str(tmp_path / "tuned"))
    assert loaded.transform(frame).collect() == tuned.transform(frame).collect()


def test_regression_with_weights(frame):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    # The rows that would pull the fit away weigh nothing.
    frame = frame.selectExpr("a", "fold", "if(fold = 1, 3 * a + 1, 100) AS label")
    estimator = KerasEstimator(model, featuresCol="a", weightCol="fold", epochs=8, **QUIET)
    scored = estimator.fit(frame).transform(frame.where("fold = 1"))
    assert scored.columns == ["a", "fold", "label", "prediction"]
    assert RegressionEvaluator().evaluate(scored) < 0.01


def test_marked_rows_validate_and_a_saved_stage_knows_its_struct_fields(frame, tmp_path):
    def make():
        layers = [keras.Input((2, 2)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential(layers)
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    def with_steps(order):
        steps = (", ".join(order).format(*pair) for pair in ("ab", "cd"))
        features = "array(struct({}), struct({})) AS features".format(*steps)
        return frame.selectExpr(features, "label", "fold = 1 AS held")

    (ours, theirs), x = twins(make), X.reshape(-1, 2, 2)
    KerasEstimator(ours, validationIndicatorCol="held", epochs=2, **QUIET).save(f"{tmp_path}/new")
    fitted = KerasEstimator.load(f"{tmp_path}/new").fit(with_steps(["{0} AS v", "{1} AS u"]))
    history = locally(theirs, (x[::2], Y[::2]), (x[1::2], Y[1::2]))
    for name in ("loss", "val_loss"):
        found = [epoch[name] for epoch in fitted.history.epochs]
        assert found == pytest.approx(history[name], 1e-4)
    fitted.save(f"{tmp_path}/fitted")
    swapped = with_steps(["{1} AS u", "{0} AS v"]).drop("held")
    rows = KerasTransformer.load(f"{tmp_path}/fitted").transform(swapped).collect()
    np.testing.assert_allclose([row.probability.toArray() for row in rows], theirs(x), atol=1e-4)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ("fold", "is double; cast it to boolean"),
        ("nullif(fold, 0) = 1", "holds a null"),
        ("true", "true in every row"),
        ("false", "true in no row"),
    ],
)
def test_a_bad_validation_indicator_is_refused(frame, held, message):
    estimator = KerasEstimator(mlp(), featuresCols=list("abcd")).setValidationIndicatorCol("held")
    with pytest.raises(DataError, match=f"validationIndicatorCol 'held'.* {message}"):
        estimator.fit(frame.selectExpr("*", f"{held} AS held"))


def test_batch_norm_uses_the_whole_batch(frame):
    def make():
        layers = [keras.layers.BatchNormalization(), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    ours, theirs = twins(make)
    fitted = KerasEstimator(ours, featuresCols=list("abcd"), numWorkers=2, epochs=2, **QUIET).fit(
        frame
    )
    locally(theirs, DATA)
    for own, other in zip(fitted.getWeights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


def test_a_loaded_estimator_does_not_fit_without_its_callbacks(frame, tmp_path):
    freeze = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)
    options = {"featuresCols": list("abcd"), "numWorkers": 1, **QUIET}
    KerasEstimator(mlp(), callbacks=[freeze], **options).save(f"{tmp_path}/first")
    KerasEstimator.load(f"{tmp_path}/first").save(f"{tmp_path}/second")
    loaded = KerasEstimator.load(f"{tmp_path}/second")
    with pytest.raises(ValueError, match="had the callbacks LearningRateScheduler"):
        loaded.fit(frame)
    loaded.callbacks = [freeze]
    np.testing.assert_equal(loaded.fit(frame).getWeights(), loaded.model.get_weights())


def test_a_stage_keeps_the_doubles_that_its_model_takes(sc):
    layer = keras.layers.Dense(1, kernel_initializer="ones", dtype="float64")
    model = keras.Sequential([keras.Input((1,), dtype="float64"), layer])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    frame = SparkSession(sc).createDataFrame([([2.0**24 + 1], 0.0)], ["features", "label"])
    fitted = KerasEstimator(model, numWorkers=1, **QUIET).fit(frame)
    assert fitted.transform(frame).first().prediction == 2**24 + 1


def test_params_are_checked():
    with pytest.raises(TypeError, match="has no param 'epoch'"):
        KerasEstimator(mlp(), epoch=3)
    assert KerasEstimator(mlp(), epochs=3).copy().getEpochs() == 3


def test_version_1_opens(frame):
    """``stages-v1`` holds y = 2a + 1, as a fitted stage and as the estimator that gave it."""
    fitted = KerasTransformer.load(str(STORED / "fitted"))
    found = [row.prediction for row in fitted.transform(frame).collect()]
    np.testing.assert_allclose(found, 2 * X[:, 0] + 1, atol=1e-6)
    estimator = KerasEstimator.load(str(STORED / "estimator"))
    np.testing.assert_equal(estimator.model.get_weights(), [[[2]], [1]])
    assert (estimator.getFeaturesCol(), estimator.getLearningRate()) == ("a", 0)


def test_a_damaged_or_newer_model_is_refused(sc, tmp_path):
    copy = shutil.copytree(STORED / "fitted", tmp_path / "copy")
    for part in (copy / "data").glob("*.parquet"):
        part.unlink()
    with pytest.raises(TFSparkError, match="is damaged"):
        KerasTransformer.load(str(copy))
    (path,) = (copy / "metadata").glob("part-*")
    metadata = json.loads(path.read_text())
    metadata["tfspark"]["format_version"] = 2
    path.write_text(json.dumps(metadata))
    with pytest.raises(TFSparkError, match="upgrade tfspark"):
        KerasTransformer.load(str(copy))
