"""The model's code gets the batch that ``fit`` gives it, and a guess is refused."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

from tests.frontends.keras.twins import (
    BATCH,
    assert_same_history,
    assert_same_variables,
    twins,
)
from tests.harness import assert_short
from tfspark import KerasModel, TFDataset, TFOptimizer, TFPredictor, TFSparkWarning

pytestmark = [
    pytest.mark.usefixtures("without_spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
A, B, Y, Z = np.random.default_rng(0).random((4, 21, 2), "float32")
W, DOUBLES = A[:, 0] + 0.5, A.astype(np.float64) + 1e9


def compiled(model, loss=None, **options):
    model.compile("sgd", loss, **options)
    return model


def functional(kind=keras.Model, package=keras, names=("a",), heads=1):
    inputs = [package.Input((2,), name=name) for name in names]
    hidden = package.layers.concatenate(inputs) if inputs[1:] else inputs[0]
    outputs = [package.layers.Dense(2, name=f"head{n}")(hidden) for n in range(heads)]
    return kind(inputs if inputs[1:] else inputs[0], outputs if heads > 1 else outputs[0])


def signature(batch):
    return tf.nest.map_structure(lambda each: (each.dtype.name, each.shape.rank), batch)


def spy(hook, seen, base):
    """A model class that notes what one of its methods gets, and trains on the first feature."""

    class Spy(base):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            if not arguments:
                package = tf_keras if base is tf_keras.Model else keras
                self.dense = package.layers.Dense(2)

    def first(part):
        return tf.cast(tf.nest.flatten(part)[0], "float32")

    def train_step(self, data):
        seen.append(signature(data))
        return base.train_step(self, (first(data), first(data)))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        seen.append(signature([part for part in (x, y, sample_weight) if part is not None]))
        return tf.reduce_mean(tf.nest.flatten(y_pred)[0] ** 2)

    def call(self, x):
        seen.append(signature(x))
        return self.dense(first(x))

    setattr(Spy, hook, locals()[hook])
    return Spy


@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize(
    ("hook", "records"),
    [
        ("train_step", (A, B, Y, Z)),
        ("train_step", ((A, B), {"y": Y})),
        ("train_step", {"p": DOUBLES, "q": B}),
        ("train_step", (A, W)),
        ("compute_loss", ({"a": A, "id": W}, (Y, Z), W)),
        ("compute_loss", (A, {"head0": DOUBLES})),
        ("compute_loss", {"a": A, "target": Y}),
        ("call", ({"only": A}, Y)),
        ("call", ((A,), Y)),
    ],
)
def test_an_override_gets_the_structure_and_types_of_fit(package, hook, records):
    found, expected = [], []

    def make(seen):
        kind = spy(hook, seen, package.Model)
        model = kind() if hook == "call" else functional(kind, package)
        return compiled(model, None if hook == "compute_loss" else "mse")

    pipeline = tf.data.Dataset.from_tensor_slices(records)
    make(expected).fit(pipeline.batch(BATCH), shuffle=False, verbose=0)
    TFOptimizer.from_keras(make(found), TFDataset.from_tf_data_dataset(pipeline, BATCH))
    assert found[0] == found[-1] == expected[-1]


class Shifted(keras.Model):
    """Its step would lose every digit of its features in float32."""

    def train_step(self, data):
        return super().train_step((tf.cast(data[0] - 1e9, "float32"), data[1]))


def doubles_input():
    x = keras.Input((2,), dtype="float64")
    shifted = layers.Rescaling(1.0, -1e9, dtype="float64")(x)
    return compiled(keras.Model(x, layers.Dense(2)(shifted)), "mse")


class Reshaping(keras.Model):
    def train_step(self, data):
        return super().train_step((ops.concatenate(data[0], 1)[:, 1:3], data[1]))


class Tracking(tf_keras.Model):
    """Descends on more than the compiled loss, which is all that tf-keras reports."""

    def compute_loss(self, x, y, y_pred, sample_weight):
        return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(y_pred**2)


class Figures(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        loss = super().compute_metrics(x, y, y_pred, sample_weight)["loss"]
        return {"loss": loss, "root": ops.sqrt(loss), "largest": ops.max(y_pred)}


def unlabelled():
    model = functional(tf_keras.Model, tf_keras)
    model.add_loss(tf.reduce_mean(model.output**2))
    return compiled(model)


def masked():
    body = [keras.Input((2, 1)), layers.Masking(), layers.Dense(1)]
    return compiled(keras.Sequential(body), "mse")


def nested_inputs():
    p, q, r = (keras.Input((2,)) for _ in range(3))
    output = layers.Dense(2)(layers.concatenate([p, q, r]))
    return compiled(keras.Model({"user": {"p": p, "q": q}, "item": r}, output), "mse")


class Errors(keras.metrics.Mean):
    def update_state(self, y, y_pred, sample_weight=None):
        super().update_state(ops.abs(y - y_pred))

    def result(self):
        return {"error": super().result(), "percent": 100 * super().result()}


CASES = {
    "nested inputs": (nested_inputs, ({"user": {"q": B, "p": A}, "item": Z}, Y)),
    "a loss for each record, and a metric with a dict": (
        lambda: compiled(functional(), keras.losses.MeanSquaredError(None), metrics=[Errors()]),
        (A, Y),
    ),
    "an unused key": (lambda: compiled(functional(), "mse"), ({"id": B, "a": A}, Y)),
    "a merging Sequential": (
        lambda: compiled(keras.Sequential([layers.Add(), layers.Dense(2)]), "mse"),
        ((A, B), Y),
    ),
    "an input of doubles": (doubles_input, (DOUBLES, Y)),
    "a step that takes doubles": (lambda: compiled(functional(Shifted), "mse"), (DOUBLES, Y)),
    "a step that joins features": (lambda: compiled(functional(Reshaping), "mse"), ((A, B), Y)),
    "weights beside an output without a loss": (
        lambda: compiled(functional(heads=2), ["mse", None]),
        (A, Y, W),
    ),
    "each output's loss": (lambda: compiled(functional(heads=2), ["mse", "mae"]), (A, (Y, Z))),
    "a masked loss": (masked, ((A * (B > 0.4))[..., None], Y[..., None])),
    "the logs of compute_metrics": (lambda: compiled(functional(Figures), "mse"), (A, Y)),
    "tf-keras's loss tracker": (lambda: compiled(functional(Tracking, tf_keras), "mse"), (A, Y)),
    "tf-keras without labels": (unlabelled, A),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_and_logs_are_those_of_fit(name):
    make, records = CASES[name]
    ours, theirs = twins(make, tf_keras if "tf-keras" in name else keras)
    pipeline = tf.data.Dataset.from_tensor_slices(records)
    if name != "a step that joins features":  # which has no test_step for such records
        held = {"validation_dataset": pipeline}, {"validation_data": pipeline.batch(8)}
    else:
        held = {}, {}
    dataset = TFDataset.from_tf_data_dataset(pipeline, 8, shuffle=False, **held[0])
    history = TFOptimizer.from_keras(ours, dataset, num_workers=2, progress=False).optimize()
    # Only eagerly does Keras 3 always weight each output's loss by the batch's size.
    theirs.run_eagerly = name == "each output's loss"
    expected = theirs.fit(pipeline.batch(8), shuffle=False, verbose=0, **held[1]).history
    assert_same_variables(ours.weights, theirs.weights)
    assert_same_history(history, expected)


def test_a_model_that_reads_the_batch_size_from_the_static_shape():
    class Static(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x + np.ones((x.shape[0], 1), "float32"))

    ours, theirs = twins(lambda: compiled(Static(), "mse"))
    with pytest.warns(TFSparkWarning, match="one worker trains it"):
        KerasModel(ours).fit(A, Y, 7, distributed=True, shuffle=False, verbose=0, num_workers=2)
    theirs.fit(tf.data.Dataset.from_tensor_slices((A, Y)).batch(7, True), shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights)
    with pytest.warns(TFSparkWarning, match="each record is scored by itself"):
        found = KerasModel(ours).predict(A, distributed=True)
    np.testing.assert_allclose(found, theirs(A), atol=1e-5)


def test_an_unused_key_is_not_needed_to_score_or_export(tmp_path):
    model = compiled(functional(names="ab"), "mse")
    records = {"b": B, "id": np.array(["x"] * 21, object), "a": A}
    expected = model.predict([A, B], verbose=0)
    np.testing.assert_allclose(KerasModel(model).predict(records, None, True), expected, atol=1e-6)
    optimizer = TFOptimizer.from_keras(model, TFDataset.from_ndarrays((records, Y), BATCH))
    optimizer.export_saved_model(tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    (found,) = loaded.signatures["serving_default"](a=A, b=B).values()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_keras_model_hands_over_series_and_weights_as_fit_does():
    found, expected = [], []
    x, y = {"a": A, "id": pd.Series(W)}, {"low": pd.Series(W), "high": Z}
    options = {"sample_weight": W, "shuffle": False, "verbose": 0}
    compiled(functional(spy("compute_loss", expected, keras.Model))).fit(x, y, **options)
    wrapped = KerasModel(compiled(functional(spy("compute_loss", found, keras.Model))))
    wrapped.fit(x, y, epochs=0, distributed=True, **options)
    assert found[0] == expected[-1]


def test_a_predict_step_gets_arrays_of_doubles_as_float32():
    class Doubling(keras.Model):
        def predict_step(self, data):
            return tf.nest.flatten(data)[0] * 2

    model, x = functional(Doubling), A.astype(np.float64)
    found, expected = KerasModel(model).predict(x, distributed=True), model.predict(x, verbose=0)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_step_that_cannot_take_flat_doubles_gets_them_as_the_model_declares():
    class Centred(keras.Model):
        def train_step(self, data):
            return super().train_step((data[0] - tf.constant(0.5), data[1]))

    def make():
        x = keras.Input((2, 2))
        return compiled(Centred(x, layers.Dense(2)(layers.Flatten()(x))), "mse")

    (ours, theirs), x = twins(make), np.hstack([A, B]).astype(np.float64)
    pipeline = tf.data.Dataset.from_tensor_slices((x, Y))
    dataset = TFDataset.from_tf_data_dataset(pipeline, BATCH, shuffle=False)
    TFOptimizer.from_keras(ours, dataset, progress=False).optimize()
    theirs.fit(x.reshape(-1, 2, 2), Y, BATCH, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights)


@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize(
    ("heads", "labels", "words"),
    [
        (2, [Y, Y, Y], r"3 labels, .* 2 outputs, \['head0', 'head1'\]; give one label for each"),
        (3, [Y, Y], "2 labels, .* 3 outputs"),
        (1, [Y, Y], "2 labels, .* 1 output,"),
        (2, {"head0": Y, "head1": Y, "id": Y}, "3 labels, .*'id'.* 2 outputs"),
    ],
)
def test_the_wrong_number_of_labels(package, heads, labels, words):
    model = compiled(functional(package.Model, package, heads=heads), ["mse"] * heads)
    with pytest.raises(ValueError, match=words) as error:
        KerasModel(model).fit(A, labels, distributed=True)
    assert_short(error)


def test_guesses_are_refused(sc):
    def train(model, dataset):
        TFOptimizer.from_keras(compiled(model, "mse"), dataset)

    with pytest.raises(ValueError, match="third part is a label or a sample weight"):
        train(functional(tf_keras.Model, tf_keras, heads=2), TFDataset.from_ndarrays((A, Y, W)))
    rdd = sc.parallelize(list(zip(A, Y, W, strict=True)))
    named = TFDataset.from_rdd(rdd, ["a", "y", "body_weight"], [[2], [2], []])
    with pytest.raises(ValueError, match="name an input that holds weights in sample_weight="):
        train(functional(), named)
    with pytest.raises(ValueError, match=r"no rows or channels of \[4, 1, 2\]"):
        model = keras.Sequential([keras.Input((4, 1, 2)), layers.Flatten(), layers.Dense(2)])
        train(model, TFDataset.from_ndarrays(([A, np.hstack([A, B, B])], Y)))


def test_values_that_would_be_padded_or_rounded_are_refused(sc):
    def scores(*columns):
        records = sc.parallelize([(list(row),) for row in zip(*columns, strict=True)], 1)
        types = ["float32", "int64"] if columns[1:] else ["float32"]
        features = [(each, [] if columns[1:] else [None]) for each in types]
        return TFPredictor.from_keras(model).predict(TFDataset.from_rdd(records, features=features))

    model = functional()
    np.testing.assert_allclose(scores(A.tolist()).collect(), model(A), atol=1e-6)
    with pytest.raises(Exception, match=r"does not have the model's input shape \[2\]; filter"):
        scores([[1.0, 2.0], [3.0]]).collect()
    np.testing.assert_allclose(scores([0.5], [3]).collect(), model(np.array([[0.5, 3]])), 1e-6)
    with pytest.raises(Exception, match="would round an integer in 'list_input_1'"):
        scores([0.5], [2**24 + 1]).collect()
