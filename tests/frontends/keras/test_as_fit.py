"""``from_keras`` on two workers against ``model.fit`` in this process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, optimizers

from tests.frontends.keras.twins import (
    IS_KERAS_3_8,
    assert_same_variables,
    assert_trains_as_fit,
    locally,
    mlp,
    on_spark,
    twins,
)
from tests.harness import classification
from tfspark import SGD, TFDataset, TFOptimizer, Top5Accuracy

pytestmark = pytest.mark.usefixtures("without_spark")
# 49 records leave a last batch of one row, so one worker has none.
DATA, HELD = classification(49), classification(21, seed=1)
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.SGD(0.1, momentum=0.9, nesterov=True),
        lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)),
        lambda: optimizers.AdamW(0.05, weight_decay=0.1, global_clipnorm=0.5),
        lambda: optimizers.RMSprop(0.01, use_ema=True, gradient_accumulation_steps=2),
    ],
    ids=["SGD", "Adam", "AdamW", "RMSprop"],
)
def test_weights_metrics_and_optimizer_state(optimizer):
    ours, theirs = assert_trains_as_fit(lambda: mlp(optimizer(), metrics=["accuracy"]), DATA, HELD)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables)


class WithSpareHead(keras.Model):
    """The weights of ``spare`` get no gradient."""

    def __init__(self):
        super().__init__()
        self.spare, self.head = layers.Dense(3, name="spare"), layers.Dense(3, "softmax")

    def call(self, x):
        self.spare(x)
        return self.head(x)

    @classmethod
    def make(cls, optimizer):
        model = cls()
        model(DATA[0])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_moving_averages_with_a_weight_that_gets_no_gradient():
    ours, theirs = assert_trains_as_fit(
        lambda: WithSpareHead.make(optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)), DATA
    )
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_checkpoint_needs_no_optimizer_state_for_a_weight_without_a_gradient(tmp_path):
    """tfspark 0.1 built the optimizer as if such a weight were frozen."""
    first = WithSpareHead.make("adam")
    first.spare.trainable = False
    on_spark(first, DATA, workers=1, epochs=1, model_dir=tmp_path)
    model = WithSpareHead.make("adam")
    TFOptimizer.from_keras(model, TFDataset.from_ndarrays(DATA)).load_checkpoint(tmp_path)
    assert_same_variables(model.weights, first.weights, 0)
    assert_same_variables(model.optimizer.variables[-4:], first.optimizer.variables[-4:], 0)


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_a_multi_optimizer_with_moving_averages():
    def make():
        bias = optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
        by_path = optimizers.OptimizerMap(optimizers.SGD(0.1, 0.5), {".*bias": bias})
        return mlp(optimizers.MultiOptimizer(by_path))

    ours, theirs = assert_trains_as_fit(make, DATA, HELD)
    assert_same_variables(ours.optimizer.variables, theirs.optimizer.variables)


def test_two_inputs_and_two_outputs():
    def make():
        left, right = keras.Input((4,), name="left"), keras.Input((2,), name="right")
        hidden = layers.Dense(5, "silu")(layers.Concatenate()([left, right]))
        outputs = [layers.Dense(3, name="kind")(hidden), layers.Dense(1, name="size")(hidden)]
        model = keras.Model([left, right], outputs)
        losses = [keras.losses.SparseCategoricalCrossentropy(from_logits=True), "mse"]
        model.compile("adam", losses, [1.0, 0.3], metrics=[["accuracy"], ["mae"]])
        return model

    def arrays(count):
        features, labels = classification(count, seed=count)
        right = features[:, :2] ** 2
        return {"right": right, "left": features}, {"size": right[:, :1], "kind": labels}

    # In whole batches, since a traced step of Keras 3 counts a short one as one record.
    ours, theirs = twins(make)
    history = on_spark(ours, arrays(48), arrays(32), workers=3)

    def listed(x, y):
        return [x["left"], x["right"]], [y["kind"], y["size"]]

    expected = locally(theirs, listed(*arrays(48)), listed(*arrays(32)))
    assert_same_variables(ours.weights, theirs.weights)
    assert {"kind_loss", "val_size_loss", "val_kind_accuracy"} < expected.keys()
    for name, values in expected.items():
        assert [epoch[name] for epoch in history.epochs] == pytest.approx(values, abs=1e-4), name


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
def test_sample_weights(reduction):
    def make():
        loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
        return mlp("adam", loss=loss, metrics=["accuracy"], weighted_metrics=["accuracy"])

    weights = RANDOM.random(49).astype(np.float32) ** 3
    assert_trains_as_fit(make, (*DATA, weights), (*HELD, weights[:21]))


def test_class_weights_and_metrics_that_are_no_means():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
        metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
        model.compile(optimizers.SGD(0.5), "binary_crossentropy", metrics=metrics)
        return model

    data, held = ((x, (y == 1).astype(np.int32)) for x, y in (DATA, HELD))
    assert_trains_as_fit(make, data, held, class_weight={1: 3.0})


def test_a_subclassed_model_with_its_own_layer_loss_regularisers_and_frozen_layer():
    class Scale(layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight(shape[-1:], "ones")

        def call(self, x):
            return x * self.factor

    class InferenceGraph(keras.Model):
        def __init__(self):
            super().__init__()
            self.frozen, self.scale = layers.Dense(6, trainable=False), Scale()
            self.head = layers.Dense(1, kernel_regularizer="l2")

        def call(self, x):
            return self.head(self.scale(self.frozen(x)))

    def make():
        model = InferenceGraph()
        model.compile(optimizers.SGD(0.05), lambda y, out: tf.math.log1p((y - out) ** 2))
        return model

    assert_trains_as_fit(make, (DATA[0], DATA[0][:, :1].astype(np.float64)))


def test_an_activity_regulariser():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, activity_regularizer="l2")])
        model.compile(optimizers.SGD(0.05), "mse")
        return model

    assert_trains_as_fit(make, DATA)


def test_a_masked_sequence_loss_with_sparse_gradients():
    def make():
        model = keras.Sequential(
            [
                keras.Input((6,), dtype="int32"),
                layers.Embedding(9, 4, mask_zero=True),
                layers.Dense(9, "softmax"),
            ]
        )
        model.compile(
            optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        return model

    tokens = RANDOM.integers(1, 9, (40, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (40, 1)))
    data = tokens.astype(np.int32), np.roll(tokens, 1, 1)
    ours, _ = assert_trains_as_fit(make, data, data)
    losses = [ours.evaluate(data[0], np.where(tokens, data[1], n), verbose=0) for n in (0, 5)]
    if IS_KERAS_3_8:  # which masks the loss, but not the metric
        losses = [loss for loss, _ in losses]
    assert losses[0] == losses[1], "the mask does not reach the loss"


def test_a_recurrent_layer():
    def make():
        model = keras.Sequential([keras.Input((4, 1)), layers.GRU(3), layers.Softmax()])
        model.compile(optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    assert_trains_as_fit(make, (DATA[0][..., None], DATA[1]))


def test_lookup_tables_and_adapted_constants_reach_the_workers():
    words = np.array(["ant", "bee", "cat", "émeu"], object)[DATA[1] + (DATA[0][:, 0] > 1)]

    def make():
        word, numbers = keras.Input((), dtype="string"), keras.Input((4,))
        normalise = layers.Normalization()
        normalise.adapt(DATA[0] * 3)
        ids = layers.StringLookup(vocabulary=["bee", "émeu", "ant"])(word)
        both = layers.Concatenate()([layers.Embedding(4, 2)(ids), normalise(numbers)])
        model = keras.Model([word, numbers], layers.Dense(3, "softmax")(both))
        model.compile(optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    ours, theirs = twins(make)
    on_spark(ours, ([words, DATA[0]], DATA[1]))
    locally(theirs, ([tf.constant(words), tf.constant(DATA[0])], DATA[1]))
    assert_same_variables(ours.weights, theirs.weights)


def noisy(package=keras):
    model = package.Sequential(
        [
            package.Input((4,)),
            package.layers.Dense(8),
            package.layers.BatchNormalization(momentum=0.5),
            package.layers.Dropout(0.5),
            package.layers.Dense(3, "softmax"),
        ]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def test_one_worker_has_the_very_dropout_and_batch_norm_of_fit():
    ours, theirs = assert_trains_as_fit(noisy, DATA, HELD, workers=1)
    assert_same_variables(ours.variables, theirs.variables)  # the generators' states too


def test_workers_drop_different_units():
    """With one mask for both workers' rows, a step would move a weight by all or by nothing."""
    model = keras.Sequential(
        [keras.Input((200,)), layers.Dropout(0.5), layers.Dense(1, None, False, "zeros")]
    )
    model.compile(optimizers.SGD(1.0), lambda _, out: -out)
    dataset = TFDataset.from_ndarrays((np.ones((2, 200)), np.zeros((2, 1))), 2)
    TFOptimizer.from_keras(model, dataset, num_workers=2, progress=False).optimize()
    assert set(model.get_weights()[0].ravel()) == {0, 1, 2}


def test_an_optim_method_in_place_of_the_models_own():
    ours, _ = twins(lambda: mlp("adam"))
    theirs, _ = twins(lambda: mlp(optimizers.SGD(0.3)))
    history = on_spark(ours, DATA, HELD, optimizer=SGD(0.3), metrics=[Top5Accuracy()])
    locally(theirs, DATA)
    assert_same_variables(ours.weights, theirs.weights)
    assert (ours.optimizer.iterations.numpy(), history.epochs[-1]["Top5Accuracy"]) == (0, 1)


@pytest.mark.parametrize("kind", ["current", "legacy"])
def test_tf_keras(kind):
    def make():
        family = tf_keras.optimizers if kind == "current" else tf_keras.optimizers.legacy
        return mlp(family.Adam(0.05), tf_keras, metrics=["accuracy"])

    assert_trains_as_fit(make, DATA, HELD, tf_keras)


def test_tf_keras_batch_norm_statistics_come_back():
    ours, theirs = twins(lambda: noisy(tf_keras), tf_keras)
    for model in (ours, theirs):
        model.layers[2].rate = 0.0
    on_spark(ours, DATA, workers=1)
    locally(theirs, DATA)
    assert_same_variables(ours.weights, theirs.weights)
