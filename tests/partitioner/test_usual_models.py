"""The whole steps of the usual Keras models need no collective that their losses do not."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from keras import ops

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import weight
from tests.partitioner.random_losses import records
from tests.partitioner.threads import Trial
from tests.worker.team import Job, train_keras
from tfspark.compiler.partitioner.spec import AllReduce

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(10, 8, 8, 3)).astype(np.float32)
VECTORS, TARGETS = records(10)
IDS = RANDOM.integers(1, 9, (10, 6), np.int32) * (np.arange(6) < RANDOM.integers(1, 7, (10, 1)))
IDS = IDS.astype(np.int32)


def chain(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def perceptron(own, x):
    return chain(
        x,
        own.Dense(4, "gelu", kernel_regularizer="l2", activity_regularizer="l2"),
        own.Dropout(0.2),
        own.GaussianNoise(0.1),
        own.LayerNormalization(),
        own.PReLU(),
    )


def convnet(own, x):
    return chain(
        x,
        own.RandomFlip(),
        own.RandomCrop(7, 7),
        own.Conv2D(4, 2, activation="swish"),
        own.MaxPool2D(),
        own.SeparableConv2D(4, 3, padding="same"),
        own.Conv2DTranspose(2, 2, 2),
        own.UpSampling2D(),
        own.GroupNormalization(2),
        own.SpatialDropout2D(0.1),
        own.GlobalAveragePooling2D(),
    )


def recurrent(own, x):
    return chain(
        x,
        own.Embedding(9, 4, mask_zero=True),
        own.Bidirectional(own.LSTM(3, dropout=0.1, recurrent_dropout=0.1)),
    )


def transformer(own, x):
    x = own.Embedding(9, 4, mask_zero=True)(x)
    seen = own.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True)
    return chain(own.Add()([x, seen]), own.LayerNormalization(), own.GlobalAveragePooling1D())


def interactions(own, x):
    table = own.Embedding(9, 4)
    x = own.Concatenate(1)([table(x[:, 0])[:, None], table(x[:, 1:2]), table(x[:, 2:])])
    pairs = own.Flatten()(own.Dot(2)([x, x]))
    return own.Lambda(lambda pairs: tf.gather(pairs, [1, 2, 8], axis=1), (3,))(pairs)


def categories(own, x):
    found = own.Hashing(5)(x)
    return own.Concatenate()(
        [own.CategoryEncoding(5)(found), own.Flatten()(own.Embedding(5, 2)(found))]
    )


MODELS = {
    "perceptron": (perceptron, VECTORS),
    "convnet": (convnet, IMAGES),
    "recurrent": (recurrent, IDS),
    "transformer": (transformer, IDS),
    "interactions": (interactions, IDS),
    "categories": (categories, IDS),
}


def model_of(body, x, package=keras, loss="mse", **compiled):
    inputs = package.Input(x.shape[1:], dtype=x.dtype.name)
    model = package.Model(inputs, package.layers.Dense(4)(body(package.layers, inputs)))
    model.compile(package.optimizers.SGD(0.05), loss, **compiled)
    return model


def trained_as_fit(make, arrays):
    """With a last batch of fewer records than workers."""
    ours, theirs = twins(make)
    plan = train_keras(ours, Job.of(arrays, epochs=1))
    theirs.fit(*arrays[:2], 8, sample_weight=[*arrays, None][2], shuffle=False, verbose=0)
    assert_same_variables(ours.weights, theirs.weights)
    return plan


def awaited(plan):
    return [each for call in plan.program.calls.values() for each in call.collectives]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_with_the_draws_of_fit_and_no_collective(name):
    body, x = MODELS[name]
    plan = trained_as_fit(lambda: model_of(body, x), [x, TARGETS, np.abs(TARGETS[:, 0])])
    assert not plan.step.gathers_rows
    assert awaited(plan) == []


@pytest.mark.parametrize("name", ["perceptron", "transformer"])
def test_a_tf_keras_model_needs_no_collective(name):
    body, x = MODELS[name]
    plan = train_keras(model_of(body, x, tf_keras), Job.of([x, TARGETS], epochs=1))
    assert not plan.step.gathers_rows
    assert awaited(plan) == []


def test_a_recurrent_tower_with_in_batch_negatives_is_split():
    def in_batch(labels, queries):
        scores = ops.matmul(queries, ops.transpose(labels))
        own = ops.arange(ops.shape(scores)[0])
        return ops.sparse_categorical_crossentropy(own, scores, from_logits=True)

    def tower(own, x):
        return chain(x, own.Embedding(9, 4, mask_zero=True), own.GRU(3))

    plan = trained_as_fit(lambda: model_of(tower, IDS, loss=in_batch), [IDS, TARGETS])
    assert plan.sparse  # each worker has only its own rows of the gradient, which the loop gives


def stock(module, base, *left_out):
    found = {name: kind for name, kind in vars(module).items() if isinstance(kind, type)}
    return [k for name, k in found.items() if issubclass(k, base) and name not in left_out]


def test_the_stock_losses_and_metrics_are_sums():
    # These mix records, or need arguments or other labels.
    others = "CategoricalGeneralizedCrossEntropy", "Circle", "CTC", "Dice", "Loss", "Tversky"
    hinges = "Hinge", "SquaredHinge"  # they ask whether all of the batch's labels are 0 or 1
    losses = stock(keras.losses, keras.losses.Loss, *others, *hinges)
    metrics = stock(keras.metrics, keras.metrics.MeanMetricWrapper, "MeanMetricWrapper", *hinges)
    own = keras.metrics

    def sparse_if_named(kind, labels):
        return ops.argmax(labels, 1) if "Sparse" in kind.__name__ else labels

    def loss(labels, scores):
        return sum(kind()(sparse_if_named(kind, labels), scores) for kind in losses)

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "softmax")])
    dense = [kind() for kind in metrics if "Sparse" not in kind.__name__]
    counting = [own.AUC(), own.Precision(), own.F1Score(), own.R2Score(), own.OneHotMeanIoU(4)]
    model.compile("sgd", loss, metrics=dense + counting)
    plan = train_keras(model, Job.of([VECTORS, np.eye(4, dtype="f")[IDS[:, 0] % 4]], epochs=1))
    assert not plan.step.gathers_rows
    assert awaited(plan) == []


def test_a_masked_loss_waits_only_for_its_count():
    def make():
        layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.Dense(9, "softmax")]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    plan = trained_as_fit(make, [IDS, IDS])
    assert not plan.step.gathers_rows
    assert (len(plan.program.calls), set(awaited(plan))) == (1, {AllReduce("Sum")})


def test_tf_1_losses_wait_for_no_collective():
    def build(x, y):
        z, labels = x @ weight("w", 4, 4), tf.nn.softmax(y)
        own = tf.losses
        own.softmax_cross_entropy(labels, z, label_smoothing=0.1)
        own.sparse_softmax_cross_entropy(tf.argmax(y, 1), z, weights=2.0)
        own.cosine_distance(labels, z, 1)
        for loss in own.absolute_difference, own.hinge_loss, own.huber_loss, own.mean_squared_error:
            loss(labels, z)
        return own.get_total_loss() + own.sigmoid_cross_entropy(labels, z)

    assert Trial(build, records(7)).check().partition.collectives == []


def test_a_concatenation_of_many_columns_stays_split():
    def make():
        x = keras.Input((4,))
        hidden = keras.layers.Dense(4)(x)
        wide = keras.layers.concatenate([hidden[:, : 1 + n % 4] for n in range(70)])
        model = keras.Model(x, keras.layers.Dense(4)(wide))
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        return model

    assert not trained_as_fit(make, [VECTORS, VECTORS]).step.gathers_rows
