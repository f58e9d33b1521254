"""``KerasModel``'s arguments, against Keras's own."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

from tests.frontends.keras.twins import (
    BATCH,
    assert_same_history,
    assert_same_variables,
    locally,
    mlp,
    twins,
)
from tests.harness import assert_short, classification, to_rdd
from tfspark import SGD, KerasModel, TFDataset, TFOptimizer, TFPredictor

pytestmark = [
    pytest.mark.usefixtures("without_spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
DATA = classification(49)
QUIET = {"shuffle": False, "verbose": 0}


def test_validation_split_holds_out_the_tail_with_its_weights():
    ours, theirs = twins(mlp)
    weights = np.linspace(0, 2, 49, dtype=np.float32)
    options = {"sample_weight": weights, "validation_split": 0.25, "initial_epoch": 1, **QUIET}
    history = KerasModel(ours).fit(*DATA, BATCH, 3, distributed=True, **options)
    assert_same_history(history, theirs.fit(*DATA, BATCH, 3, **options).history)
    assert_same_variables(ours.weights, theirs.weights)


def test_validation_split_of_a_shuffled_dataset_is_the_tail_of_its_source(sc):
    ours, theirs = twins(mlp)
    dataset = TFDataset.from_rdd(to_rdd(sc, DATA, [30, 0, 12, 7]), batch_size=64)
    history = KerasModel(ours).fit(dataset, validation_split=0.3, verbose=0)
    assert_same_history(history, theirs.fit(*DATA, 64, validation_split=0.3, **QUIET).history)
    assert len(dataset) == 49


def test_validation_data_overrides_validation_split_and_may_alone_have_weights():
    ours, theirs = twins(mlp)
    held = (*classification(9, seed=1), np.linspace(0, 2, 9, dtype=np.float32))
    history = KerasModel(ours).fit(*DATA, BATCH, 1, held, True, validation_split=0.5, **QUIET)
    assert_same_history(history, locally(theirs, DATA, held, epochs=1, validation_split=0.5))


def test_arrays_are_trained_on_spark_for_a_model_dir_or_an_optim_method(tmp_path):
    (ours, _), (theirs, _) = (
        twins(lambda: mlp("adam")),
        twins(lambda: mlp(keras.optimizers.SGD(0.3))),
    )
    KerasModel(ours, tmp_path, SGD(0.3)).fit(*DATA, BATCH, **QUIET)
    locally(theirs, DATA, epochs=1)
    assert_same_variables(ours.weights, theirs.weights)
    restored = mlp()
    TFOptimizer.from_keras(
        restored, TFDataset.from_ndarrays(DATA), optimizer=SGD()
    ).load_checkpoint(tmp_path)
    assert_same_variables(restored.weights, theirs.weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_split": 0.99}, "leaves none to train on"),
        ({"validation_split": 1e-20}, "leaves none to validate on"),
        ({"validation_split": 20}, "validation_split must be a number .*below 1"),
        ({"steps_per_epoch": 0}, "steps_per_epoch must be a whole number of at least 1"),
        ({"validation_data": DATA[:1]}, "must both have labels"),
    ],
)
def test_arguments_that_cannot_be_honoured(options, message):
    with pytest.raises(ValueError, match=message) as error:
        KerasModel(mlp()).fit(*DATA, distributed=True, **options)
    assert_short(error)


TABLE = pd.DataFrame(
    {
        "visits": np.arange(20) % 5,
        "city": ["Oslo", "Köln", "Rome", "Oslo"] * 5,
        "spend": np.linspace(0, 1, 20),
    }
)
TARGETS = pd.DataFrame({"late": np.linspace(-1, 1, 20), "early": np.arange(20) % 2})


def table_model():
    spend, visits = keras.Input((1,), name="spend"), keras.Input((1,), name="visits")
    city = keras.Input((1,), dtype="string", name="city")
    one_hot = layers.StringLookup(vocabulary=["Oslo", "Köln"], output_mode="multi_hot")(city)
    joined = layers.Concatenate()([spend, visits, layers.Rescaling(1.0)(one_hot)])
    outputs = [layers.Dense(1, name=name)(joined) for name in ("early", "late")]
    model = keras.Model([spend, visits, city], outputs)
    model.compile("sgd", ["mse", "mse"])
    return model


@pytest.mark.parametrize("distributed", [False, True])
def test_a_mixed_dataframe_binds_by_name_in_fit_evaluate_and_predict(distributed):
    ours, theirs = twins(table_model)
    x = [TABLE[name].to_numpy() for name in ("spend", "visits", "city")]
    y = [TARGETS[name].to_numpy() for name in ("early", "late")]
    wrapped, reordered = KerasModel(ours), (TABLE.iloc[:, ::-1], TARGETS.iloc[:, ::-1])
    wrapped.fit(TABLE, TARGETS, BATCH, 1, reordered, distributed, **QUIET)
    locally(theirs, (x, y), epochs=1)
    assert_same_variables(ours.trainable_weights, theirs.trainable_weights)
    expected = theirs.evaluate(x, y, return_dict=True, verbose=0)
    assert wrapped.evaluate(*reordered, distributed=distributed) == pytest.approx(
        expected, abs=1e-4
    )
    found = wrapped.predict(TABLE, distributed=distributed)
    np.testing.assert_allclose(found, theirs.predict(x, verbose=0), atol=1e-4)
    with pytest.raises(
        ValueError, match=r"\['spend', 'visits', 'city'\], but .*\['visits', 'city'"
    ):
        wrapped.predict(TABLE[["visits", "city"]], distributed=distributed)


def test_a_dataframe_of_numbers_binds_by_name_as_a_dataset_too():
    a, b = keras.Input((1,), name="spend"), keras.Input((1,), name="visits")
    predictor = TFPredictor.from_keras(keras.Model([a, b], a - b))
    found = predictor.predict(TFDataset.from_ndarrays(TABLE[["visits", "spend"]])).collect()
    np.testing.assert_allclose(np.ravel(found), TABLE.spend - TABLE.visits, atol=1e-6)


@pytest.mark.parametrize("distributed", [False, True])
def test_numbers_of_several_types_feed_one_input_side_by_side(distributed):
    frame = pd.DataFrame(DATA[0]).assign(flag=DATA[1] > 0).iloc[:, 1:]
    model = mlp()
    found = KerasModel(model).predict(frame, distributed=distributed)
    np.testing.assert_allclose(found, model(frame.to_numpy("float32")), atol=1e-5)
