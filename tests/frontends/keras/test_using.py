import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.frontends.keras.twins import (
    BATCH,
    assert_same_history,
    assert_same_variables,
    assert_trains_as_fit,
    locally,
    mlp,
    on_spark,
    twins,
)
from tests.harness import assert_short, classification, to_rdd
from tfspark import (
    EarlyStopping,
    KerasModel,
    MaxEpoch,
    MaxIteration,
    SeveralIteration,
    ShapeError,
    TFDataset,
    TFOptimizer,
    TrainingError,
    TrainSummary,
)

pytestmark = pytest.mark.usefixtures("without_spark")
DATA = classification(49)


def optimizer_of(model, arrays=DATA, **options):
    dataset = TFDataset.from_ndarrays(arrays, BATCH, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, progress=False, **options)


def test_a_checkpoint_resumes_mid_epoch_in_a_model_that_is_built_again(tmp_path):
    def make():
        schedule = keras.optimizers.schedules.ExponentialDecay(0.08, 1, 0.5)
        return mlp(keras.optimizers.Adam(schedule), metrics=["accuracy"])

    first, theirs = twins(make)
    optimizer_of(first, model_dir=tmp_path).optimize(MaxIteration(2), SeveralIteration(2))
    again, summary = make(), TrainSummary(tmp_path, "logs")
    assert again.layers[0].name != first.layers[0].name
    resumed = optimizer_of(again, num_workers=3)
    resumed.load_checkpoint(tmp_path)
    resumed.set_train_summary(summary.set_summary_trigger("LearningRate", SeveralIteration(1)))
    history = resumed.optimize(MaxEpoch(1))
    expected = locally(theirs, DATA, epochs=1)
    assert_same_variables(again.weights, theirs.weights)
    assert history.epochs[0]["accuracy"] == pytest.approx(expected["accuracy"][0])
    assert [row[1] for row in summary.read_scalar("LearningRate")] == pytest.approx([0.02, 0.01])
    assert summary.read_scalar("accuracy")[0][:2] == pytest.approx([4, expected["accuracy"][0]])


def test_early_stopping_restores_the_weights_and_leaves_the_optimizer_at_its_last_step():
    ours, theirs = twins(lambda: mlp(keras.optimizers.SGD(0.5, momentum=0.5, use_ema=True)))
    contrary = DATA[0], (DATA[1] + 1) % 3
    dataset = TFDataset.from_ndarrays(DATA, BATCH, val_tensors=contrary, shuffle=False)
    optimizer = TFOptimizer.from_keras(ours, dataset, progress=False)
    optimizer.optimize(EarlyStopping("val_loss", 2, restore_best_weights=True))
    stopping = keras.callbacks.EarlyStopping("val_loss", patience=2, restore_best_weights=True)
    locally(theirs, DATA, contrary, epochs=99, callbacks=[stopping])
    assert_same_variables(ours.weights, theirs.weights)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables)


def test_the_models_metrics_end_with_the_last_epochs_state():
    ours, theirs = assert_trains_as_fit(lambda: mlp(metrics=["accuracy"]), DATA)
    for name, value in theirs.get_metrics_result().items():
        assert float(ours.get_metrics_result()[name]) == pytest.approx(float(value), abs=1e-5)


def test_ids_that_are_doubles_reach_an_integer_input_whole():
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, layers.Embedding(2, 1, "zeros")(ids % 2))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    optimizer_of(model, (np.array([2.0**24 + 1]), np.ones(1))).optimize()
    assert model.get_weights()[0].ravel().tolist() == [0, 1]


def test_keras_model_fits_evaluates_and_predicts(sc, tmp_path):
    ours, theirs = twins(lambda: mlp("adam", metrics=["accuracy"]))
    wrapped, weights = KerasModel(ours), np.linspace(0, 2, 49, dtype=np.float32)
    options = {"sample_weight": weights, "shuffle": False, "verbose": 0}
    for _ in range(2):
        history = wrapped.fit(*DATA, BATCH, 1, DATA, distributed=True, **options)
        assert_same_history(history, locally(theirs, (*DATA, weights), DATA, epochs=1))
    np.testing.assert_allclose(wrapped.get_weights()[0], theirs.get_weights()[0], atol=1e-4)

    wrapped.save_model(tmp_path / "model.keras")
    wrapped = KerasModel.load_model(tmp_path / "model.keras")
    expected = pytest.approx(theirs.evaluate(*DATA, return_dict=True, verbose=0), abs=1e-4)
    assert wrapped.evaluate(*DATA) == expected
    assert wrapped.evaluate(to_rdd(sc, DATA, [0, 30, 19]), batch_per_thread=7) == expected
    found = wrapped.predict(DATA[0], distributed=True)
    np.testing.assert_allclose(found, theirs.predict(DATA[0], verbose=0), atol=1e-4)


def test_columns_of_a_dataframe_go_side_by_side_and_one_holds_the_weights(sc):
    from pyspark.sql import SparkSession

    weights = np.linspace(0, 2, 49, dtype=np.float32)
    rows = np.column_stack([*DATA, weights]).tolist()
    frame = SparkSession.builder.getOrCreate().createDataFrame(rows, list("abcdyw"))
    dataset = TFDataset.from_dataframe(frame, list("abcd"), ["w", "y"], BATCH, shuffle=False)
    ours, theirs = twins(mlp)
    TFOptimizer.from_keras(ours, dataset, sample_weight="w", progress=False).optimize()
    locally(theirs, (*DATA, weights), epochs=1)
    assert_same_variables(ours.weights, theirs.weights)


class OwnLoop(keras.Sequential):
    def make_train_function(self, force=False):
        return super().make_train_function(force)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, labels, outputs, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(outputs)))

    def result(self):
        return self.value


def own_loop():
    model = OwnLoop([layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def frozen():
    model = mlp()
    model.trainable = False
    return model


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (own_loop, TrainingError, "OwnLoop overrides make_train_function"),
        (frozen, TrainingError, "nothing to train"),
        (lambda: keras.Sequential([layers.Dense(1)]), ValueError, "not compiled"),
        (lambda: "model.keras", TypeError, "expected a Keras model, not a str"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, kind, words):
    with pytest.raises(kind, match=words) as error:
        optimizer_of(make())
    assert_short(error)


def test_a_metric_that_is_no_sum_trains_as_in_fit_and_is_refused_in_validation():
    assert_trains_as_fit(lambda: mlp(metrics=[Largest()]), DATA)
    with pytest.raises(TrainingError, match="metric 'largest' has a non-additive") as error:
        on_spark(mlp(metrics=[Largest()]), DATA, DATA)
    assert_short(error)


def test_graph_mode_is_named_as_the_cause():
    model, dataset = mlp(), TFDataset.from_ndarrays(DATA)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="graph mode"):
        TFOptimizer.from_keras(model, dataset)


def test_records_that_do_not_suit_the_model():
    with pytest.raises(ValueError, match="needs labels"):
        optimizer_of(mlp(), DATA[0])
    with pytest.raises(ValueError, match="cannot tell the model's features from its labels"):
        optimizer_of(mlp(), [*DATA, DATA[1]])
    with pytest.raises(
        ShapeError, match=r"value 4, but received input with shape \(None, 3\)"
    ) as error:
        optimizer_of(mlp(), (DATA[0][:, :3], DATA[1]))
    assert error.value.findings[0].filename == __file__


def test_the_shape_checker_points_into_a_custom_loss():
    def crossed(labels, outputs):
        return tf.reduce_mean(tf.square(outputs - labels[:, 0]), -1)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile("sgd", crossed)
    with pytest.raises(ShapeError, match="cross-record-broadcast") as error:
        optimizer_of(model, (DATA[0], DATA[0][:, :1]))
    assert "outputs - labels[:, 0]" in str(error.value)
