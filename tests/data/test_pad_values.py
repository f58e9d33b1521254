"""``pad_values``, and the refusals where padding would count."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.feeding import epochs_of
from tfspark import SGD, KerasEstimator, KerasModel, TFDataset, TFOptimizer, TrainingError

pytestmark = pytest.mark.usefixtures("without_spark")

ITEMS = [np.full((1 + n % 3, 2), n / 8, "float32") for n in range(8)]
LABELS = [items[:, 0] + 1 for items in ITEMS]
ARRAYS = {"items": np.fromiter(ITEMS, object)}, {"score": np.fromiter(LABELS, object)}


def ranker(length=None):
    def loss(labels, scores):  # which ignores the label -1, as ranking losses do
        return tf.reduce_sum(tf.where(labels == -1, 0.0, tf.square(labels - scores)), 1)

    items = keras.Input((length, 2), name="items")
    model = keras.Model(items, keras.layers.Dense(1, kernel_initializer="ones")(items)[..., 0])
    model.compile(keras.optimizers.SGD(0.05), loss)
    return model


def dataset(**options):
    return TFDataset.from_ndarrays((ARRAYS[0], ARRAYS[1]["score"]), 8, shuffle=False, **options)


@pytest.mark.parametrize("length", [None, 5])
def test_stated_values_pad_to_the_longest_or_to_a_fixed_input(length):
    ours, theirs = ranker(length), ranker(length)
    options = {"maxlen": length, "padding": "post", "dtype": "float32"}
    x, y = (keras.utils.pad_sequences(each, value=-1, **options) for each in (ITEMS, LABELS))
    theirs.train_on_batch(x, y)
    padded = dataset(pad_values={"items": -1, "input_1": -1})
    KerasModel(ours).fit(padded, num_workers=2, verbose=0)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-5)
    assert KerasModel(ours).evaluate(padded)["loss"] == pytest.approx(
        theirs.evaluate(x, y, verbose=0), rel=1e-4
    )


def test_an_estimator_takes_pad_values(spark):
    rows = [(x.tolist(), y.tolist()) for x, y in zip(ITEMS, LABELS, strict=True)]
    frame = spark.createDataFrame(rows, "features array<array<float>>, label array<float>")
    stage = KerasEstimator(ranker(), padValues={"label": -1}, numWorkers=1, progress=False)
    theirs = ranker()
    options = {"padding": "post", "dtype": "float32", "value": -1}
    theirs.train_on_batch(*(keras.utils.pad_sequences(each, **options) for each in (ITEMS, LABELS)))
    found = stage.fit(frame).transform(frame).collect()[1].prediction
    np.testing.assert_allclose(found, theirs(ITEMS[1][None])[0], atol=1e-5)


def test_padding_that_would_count_is_refused():
    with pytest.raises(TrainingError, match=r"would count as labels; .*pad_values=\{'input_1': v"):
        KerasModel(ranker()).fit(dataset(), num_workers=2, verbose=0)
    with pytest.raises(TrainingError, match="'items' is longer than the model's"):
        KerasModel(ranker(2)).evaluate(dataset(pad_values={"items": 0, "input_1": -1}))
    with tf.Graph().as_default(), pytest.raises(ValueError, match="could fill a short record out"):
        inputs = [
            tf.compat.v1.placeholder("float32", each) for each in ([None, 3, 2], [None, None])
        ]
        loss = tf.reduce_mean(inputs[0] * tf.compat.v1.get_variable("w", []))
        TFOptimizer(loss, SGD(), dataset=dataset(), inputs=({"items": inputs[0]}, inputs[1]))


def test_a_map_keeps_the_value_and_a_new_input_can_be_given_one():
    mapped = dataset(pad_values={"input_1": -1}).map(lambda x, y: ({"n": tf.as_string(y)}, y * 0))
    mapped.pad_values = {"n": "none"}
    (((features, labels),),) = epochs_of(mapped)
    assert (features["n"][0, 1], labels[0].tolist()) == (b"none", [0, -1, -1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": 0}, "pad_values needs the name of an input"),
        ({"items": "x"}, "which is no float32 value"),
        ({"items": [1, 2]}, "which is no float32 value"),
        (-1, "must be a dict by input name"),
    ],
)
def test_bad_pad_values(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataset(pad_values=given)
