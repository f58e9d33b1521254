"""Models with steps of their own, on three workers, against ``model.fit`` in this process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops, optimizers

from tests.frontends.keras.custom_models import (
    MODELS,
    VALIDATED,
    Classifier,
    compiled,
    descend,
    records,
)
from tests.frontends.keras.twins import (
    BATCH,
    IS_KERAS_3_8,
    assert_same_history,
    assert_same_variables,
    assert_trains_as_fit,
    mlp,
    on_spark,
    twins,
)
from tfspark import (
    SGD,
    EarlyStopping,
    KerasModel,
    MaxEpoch,
    MaxIteration,
    SeveralIteration,
    ShapeError,
    TFDataset,
    TFOptimizer,
    TFSparkWarning,
    Top1Accuracy,
    TrainingError,
)

pytestmark = [
    pytest.mark.usefixtures("without_spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
LABELLED = records("labelled", 34)  # the last batch has two records, so one worker has none


def batches(arrays):
    return tf.data.Dataset.from_tensor_slices(arrays if arrays[1:] else arrays[0]).batch(BATCH)


def optimizer_for(model, arrays, validation=None, **options):
    dataset = TFDataset.from_ndarrays(arrays, BATCH, val_tensors=validation, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, progress=False, **{"num_workers": 3, **options})


@pytest.mark.parametrize("name", MODELS)
def test_weights_and_logs_are_those_of_fit(name):
    make, kind = MODELS[name]
    ours, theirs = twins(make, tf_keras if name.startswith("tf-keras") else keras)
    arrays, held = records(kind, 34), records(kind, 23, 1) if name in VALIDATED else None
    history = optimizer_for(ours, arrays, held).optimize(MaxEpoch(2))
    options = {"validation_data": held and batches(held), "verbose": 0, "shuffle": False}
    theirs.run_eagerly = True  # on several threads, Keras's own WGAN differs from run to run
    expected = theirs.fit(batches(arrays), epochs=2, **options).history
    if name == "SAM" and IS_KERAS_3_8:
        # There fit logs a nested validation metric under the training metric's name.
        expected["val_accuracy"] = expected.pop("accuracy")
        for epoch in history.epochs:
            del epoch["accuracy"]
    assert_same_variables(ours.weights, theirs.weights)
    assert_same_history(history, expected)


def test_every_optimizer_tracker_and_seed_resumes_in_mid_epoch(tmp_path):
    make, arrays = MODELS["GAN"][0], records("x", 48)
    (first, whole), resumed = twins(make), make()
    optimizer_for(first, arrays, model_dir=tmp_path).optimize(MaxIteration(4), SeveralIteration(4))
    optimizer = optimizer_for(resumed, arrays, num_workers=2)
    optimizer.load_checkpoint(tmp_path)
    history = optimizer.optimize(MaxEpoch(2))
    expected = whole.fit(batches(arrays), epochs=2, verbose=0, shuffle=False).history
    for part in ("g_optimizer", "d_optimizer"):
        assert_same_variables(getattr(resumed, part).variables, getattr(whole, part).variables)
    assert_same_variables(resumed.variables, whole.variables)
    assert history.to_pandas().loc[2, "d_loss"] == pytest.approx(expected["d_loss"][1], abs=1e-5)
    assert "loss" not in history.to_pandas()


def test_mixed_float16_skips_the_steps_that_overflow():
    def make():
        hidden = [layers.Dense(size, dtype="mixed_float16") for size in (8, 3)]
        model = keras.Sequential([keras.Input((4,)), *hidden, layers.Softmax(dtype="float32")])
        inner = optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        scaled = optimizers.LossScaleOptimizer(inner, initial_scale=2.0**20, dynamic_growth_steps=3)
        return compiled(model, scaled, loss="sparse_categorical_crossentropy", metrics=["accuracy"])

    (ours, theirs), arrays = twins(make), records("labelled", 96)
    history = on_spark(ours, arrays, workers=3)
    expected = theirs.fit(*arrays, BATCH, 2, verbose=0, shuffle=False).history
    applied = [int(model.optimizer.inner_optimizer.iterations) for model in (ours, theirs)]
    assert 0 < applied[0] == applied[1] < 12
    assert int(ours.optimizer.iterations) == int(theirs.optimizer.iterations)
    assert ours.optimizer.dynamic_scale.numpy() == theirs.optimizer.dynamic_scale.numpy()
    assert_same_variables(ours.weights, theirs.weights, 1e-3)
    assert [epoch["loss"] for epoch in history.epochs] == pytest.approx(expected["loss"], abs=2e-3)


@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize("by_layer", [True, False])
def test_synchronized_batch_norm(package, by_layer):
    def make():
        norm = package.layers.BatchNormalization(momentum=0.5, synchronized=by_layer)
        head = package.layers.Dense(3, "softmax")
        model = package.Sequential([package.Input((4,)), package.layers.Dense(5), norm, head])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    ours, theirs = twins(make, package)
    on_spark(ours, LABELLED, workers=3, sync_batch_norm=not by_layer)
    theirs.fit(*LABELLED, BATCH, 2, verbose=0, shuffle=False)
    assert_same_variables(ours.weights, theirs.weights)


def test_a_custom_gradient_sees_the_whole_batch():
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda upstream: tf.clip_by_norm(upstream, 0.05)

    def make():
        parts = [layers.Dense(5), layers.Lambda(clipped), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *parts])
        return compiled(model, loss="sparse_categorical_crossentropy")

    assert_trains_as_fit(make, LABELLED)


def test_an_overridden_predict_step_and_test_step_score_on_spark():
    model, (x,) = MODELS["VAE"][0](), records("x", 16)
    dataset = TFDataset.from_ndarrays(x, batch_per_thread=5)
    np.testing.assert_allclose(
        KerasModel(model).predict(dataset).collect(), model.predict(x, verbose=0), atol=1e-6
    )


class Plain(Classifier):
    def train_step(self, data):
        gradients, loss, _ = self.gradients(*data)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"error": loss}

    def test_step(self, data):
        return {"error": self.gradients(*data)[1]}


@pytest.mark.parametrize("records_held", [23, 53])
def test_a_figure_for_one_batch_is_the_last_batchs_in_validation(records_held):
    held = records("labelled", records_held, 1)
    assert_trains_as_fit(lambda: Plain.make(metrics=()), LABELLED, held, workers=3)


def stepping(step, **options):
    return type("Stepping", (Classifier,), {"train_step": step}).make(metrics=(), **options)


def test_a_built_in_batch_size_is_run_whole_on_every_worker():
    def step(self, data):
        x, y = data
        return keras.Model.train_step(self, (x + ops.linspace(0.0, 1.0, BATCH)[:, None], y))

    with pytest.warns(TFSparkWarning, match="(?s)repeated-step.*tf.shape"):
        assert_trains_as_fit(lambda: stepping(step), records("labelled", 32))


def test_a_loss_that_is_not_finite_leaves_finite_weights():
    model, (x, y) = MODELS["adversarial"][0](), records("labelled", 48)
    x[40] = np.nan
    with pytest.raises(TrainingError, match=r"the loss is nan at step 3.*those of step [012]"):
        optimizer_for(model, (x, y)).optimize()
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


def test_the_shape_checker_sees_the_losses_of_an_overridden_step():
    def step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.square(self(data[0])[:, :1] - ops.cast(data[1], "float32")))
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"loss": loss}

    with pytest.raises(ShapeError, match=r"(?s)broadcast.*test_custom_steps.py"):
        optimizer_for(stepping(step), LABELLED)


def test_a_change_between_calls_is_traced():
    def step(self, data):
        return keras.Model.train_step(self, (data[0] * self.gain, data[1]))

    ours, theirs = twins(lambda: stepping(step))
    ours.gain = 1.0
    optimizer = optimizer_for(ours, LABELLED, num_workers=1)
    for epoch, gain in enumerate((1.0, 3.0), 1):
        ours.gain = theirs.gain = gain
        optimizer.optimize(MaxEpoch(epoch))
        theirs.make_train_function(force=True)
        theirs.fit(*LABELLED, BATCH, verbose=0, shuffle=False)
    assert_same_variables(ours.weights, theirs.weights)


@pytest.mark.parametrize(
    ("options", "trigger", "message"),
    [
        ({"optimizer": SGD()}, None, "Plain overrides train_step.*leave optimizer= out"),
        ({"metrics": Top1Accuracy()}, None, "Top1Accuracy has no predictions"),
        ({}, EarlyStopping("loss"), r"EarlyStopping watches the loss.*\['error'\]"),
    ],
)
def test_what_an_overridden_step_cannot_be_given(options, trigger, message):
    model = Plain.make(metrics=())
    with pytest.raises(ValueError, match=message):
        optimizer_for(model, LABELLED, **options).optimize(trigger)


def test_a_step_that_trains_nothing_or_returns_no_dict():
    with pytest.raises(TrainingError, match="changes no weight"):
        optimizer_for(stepping(lambda self, data: {"loss": ops.mean(data[0])}), LABELLED)
    with pytest.raises(TypeError, match="returned a NoneType; return a dict"):
        optimizer_for(stepping(lambda self, data: None), LABELLED)
    with pytest.raises(TrainingError, match="compile with run_eagerly=False"):
        optimizer_for(stepping(keras.Model.train_step, run_eagerly=True), LABELLED)
    optimizer_for(mlp(run_eagerly=True), LABELLED)  # Keras's own code keeps no state in Python


def test_tracing_leaves_the_model_as_it_was():
    model = mlp()
    optimizer, before = model.optimizer, set(vars(model))
    optimizer_for(model, LABELLED)
    assert model.optimizer is optimizer
    assert not {"compute_loss", "compute_metrics"} & (set(vars(model)) - before)


def test_python_control_flow_in_a_tf_keras_layer():
    class Gate(tf_keras.layers.Layer):
        def call(self, x):
            if tf.reduce_sum(x) > 0:
                return x
            return -x

    def make():
        parts = [tf_keras.Input((4,)), Gate(), tf_keras.layers.Dense(3, "softmax")]
        model = tf_keras.Sequential(parts)
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    assert_trains_as_fit(make, LABELLED, package=tf_keras)


@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
def test_rows_of_a_table_that_all_records_share_reach_the_optimizer_whole(reduction):
    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = layers.Embedding(3, 2), layers.Embedding(4, 2)

        def call(self, ids):
            return self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[1]) % 3)

    def make():
        parts = [Positions(), layers.Flatten(), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,), dtype="int32"), *parts])
        loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
        return compiled(model, optimizers.Adam(0.05), loss=loss)

    assert_trains_as_fit(make, ((LABELLED[0] > 0).astype("int32"), LABELLED[1]), workers=3)
