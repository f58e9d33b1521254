"""Which losses are means, so that their values on the parts of a batch can be averaged."""

import keras
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import weight
from tests.partitioner.random_losses import KEEP_APART, MIX, composed
from tfspark.compiler.data_parallel import DataParallel
from tfspark.compiler.loss_reduction import Batching, Reductions
from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.schema import FieldSpec, Schema
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.graph.placeholders import Placeholders

ROWS = FieldSpec("x", (4,), "float32"), FieldSpec("y", (4,), "float32")


def analysed(build, specs=ROWS, rows=None):
    with tf.Graph().as_default():
        fed = Placeholders(specs, rows)
        inputs = [fed.ragged(n) if spec.varies else fed.inputs[n] for n, spec in enumerate(specs)]
        loss = build(*inputs)
        roots = [loss, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
    model = ModelSpec(inputs=fed.numbered, loss=loss, open_store=None)
    found = Reductions(model, roots, Batching(Schema(list(specs)), 8, 4), is_training=True)
    found.weight = found.mean(loss)
    return found


def size(x):
    return tf.cast(tf.size(x), tf.float32)


weighted, total = tf.losses.compute_weighted_loss, tf.reduce_sum
WEIGHTED = -1  # in place of the number of counts to sum over the batch first
MEANS = {
    "mean": (lambda each, mask, w: tf.reduce_mean(each), 0),
    "tf.losses": (lambda each, mask, w: weighted(each), 0),
    "sum over size": (lambda each, mask, w: total(each) / size(each), 0),
    "sum of means": (lambda each, mask, w: total(tf.reduce_mean(each @ w, 0)), 0),
    "weights": (lambda each, mask, w: weighted(each, mask) / 2 + tf.nn.l2_loss(w), WEIGHTED),
    "mask": (lambda each, mask, w: total(each * mask) / total(mask), WEIGHTED),
    "mask and mean": (lambda each, mask, w: weighted(each, mask) + tf.reduce_mean(each), 1),
    "two masks": (lambda each, mask, w: weighted(each, mask) + weighted(each, 1 - mask), 2),
    "one draw": (lambda each, mask, w: tf.reduce_mean(each) * tf.random.uniform([]), 0),
    "dropout": (lambda each, mask, w: tf.reduce_mean(tf.nn.dropout(each, rate=0.5)), 0),
}
OTHERS = {
    "sum": lambda each, mask, w: 0.5 * total(each),
    "weighted sum": lambda each, mask, w: weighted(each, reduction="weighted_sum"),
    "sum and mean": lambda each, mask, w: total(each) + tf.reduce_mean(each),
    "sum over a constant": lambda each, mask, w: total(each) / 8,
    "epsilon": lambda each, mask, w: total(each * mask) / (total(mask) + 1e-3),
    "at least one": lambda each, mask, w: total(each * mask) / tf.maximum(total(mask), 1),
    "one less": lambda each, mask, w: total(each) / (size(each) - 1),
    "trained divisor": lambda each, mask, w: total(mask) / total(each),
    "random mask": lambda each, mask, w: weighted(each, tf.nn.dropout(mask, rate=0.5)),
    "root": lambda each, mask, w: tf.sqrt(tf.reduce_mean(each)),
    "product": lambda each, mask, w: tf.reduce_mean(each) * tf.reduce_mean(mask),
    "maximum": lambda each, mask, w: tf.reduce_max(each),
    "two selections": lambda each, mask, w: (
        tf.reduce_mean(tf.boolean_mask(each, mask > 0)) + tf.reduce_mean(each)
    ),
    "centred selection": lambda each, mask, w: tf.reduce_mean(
        tf.square((chosen := tf.boolean_mask(each, mask > 0)) - tf.reduce_mean(chosen))
    ),
}


def head(make):
    return lambda x, mask: make(tf.square(x @ (w := weight("w", 4, 4))), mask, w)


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_averaged(name, rows):
    make, divisors = MEANS[name]
    found = analysed(head(make), rows=rows)
    assert found.obstacle is None
    assert (WEIGHTED if found.weight else len(found.divisors)) == divisors


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_not(name):
    assert analysed(head(OTHERS[name])).obstacle is not None


@pytest.mark.parametrize("name", [*KEEP_APART, *MIX])
def test_a_mean_is_averaged_only_over_ops_that_keep_records_apart(name):
    # Batch norm is per worker, and what a custom gradient does is not in the loss's graph.
    is_averaged = name in {*KEEP_APART, "fused batch norm", "custom gradient"} - {"map"}
    assert (analysed(composed([name], "mean")).obstacle is None) == is_averaged


def test_the_size_may_be_divided_by_before_the_sum():
    assert analysed(head(lambda each, mask, w: total(each / size(each)) * 3)).obstacle is None


def test_a_mean_over_selected_rows_is_weighted_by_them():
    found = analysed(head(lambda each, mask, w: tf.reduce_mean(tf.boolean_mask(each, mask > 0))))
    assert found.obstacle is None
    assert found.weight.tensor.shape.as_list() == [None]


@pytest.mark.parametrize("pool", [tf.reduce_mean, tf.reduce_sum, tf.reduce_max])
def test_pooling_a_ragged_input_keeps_records_apart(pool):
    def loss(ids):
        return tf.reduce_mean(pool(tf.gather(weight("table", 9, 3), ids), 1) @ weight("w", 3, 2))

    assert analysed(loss, [FieldSpec("ids", (None,), "int32")]).obstacle is None


def test_a_counter_of_records_is_not_averaged():
    def loss(x, y):
        seen = tf.Variable(0.0, trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(seen, size(x)))
        return tf.reduce_mean(x @ weight("w", 4, 1))

    assert analysed(loss).obstacle is not None


L, M = keras.layers, keras.metrics
IDS, IMAGE = FieldSpec("x", (None,), "int32"), FieldSpec("x", (8, 8, 3), "float32")
CLASS, TAGS = FieldSpec("y", (), "int32"), FieldSpec("y", (None,), "int32")
BINARY = FieldSpec("y", (1,), "float32")
SPARSE = "sparse_categorical_crossentropy"


def attention(x):
    x = L.Embedding(9, 4, mask_zero=True)(x)
    x = L.LayerNormalization()(
        x + L.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True)
    )
    return L.Dense(3)(x)


def stack(*layers):
    return lambda x: keras.Sequential([make() for make in layers])(x)


KERAS = {
    "convnet": (
        stack(
            lambda: L.RandomFlip(),
            lambda: L.Conv2D(4, 3, padding="same"),
            L.BatchNormalization,
            L.MaxPool2D,
            lambda: L.SeparableConv2D(4, 3, activation="gelu", padding="same"),
            lambda: L.Conv2DTranspose(2, 2, 2, activation="swish"),
            L.UpSampling2D,
            lambda: L.GroupNormalization(2),
            lambda: L.SpatialDropout2D(0.1),
            L.Flatten,
            lambda: L.Dense(3, "softmax"),
        ),
        (IMAGE, CLASS),
        SPARSE,
        lambda: ["accuracy", M.SparseTopKCategoricalAccuracy(2)],
    ),
    "tagger": (
        stack(
            lambda: L.Embedding(9, 4, mask_zero=True),
            lambda: L.Bidirectional(L.LSTM(3, return_sequences=True, dropout=0.1)),
            lambda: L.GRU(3, return_sequences=True),
            lambda: L.Dense(3, "softmax"),
        ),
        (IDS, TAGS),
        SPARSE,
        lambda: ["accuracy"],
    ),
    "masked": (
        stack(lambda: L.Embedding(9, 4, mask_zero=True), lambda: L.Dense(3, "softmax")),
        (IDS, TAGS),
        SPARSE,
        lambda: ["accuracy"],
    ),
    "transformer": (attention, (IDS, TAGS), SPARSE, lambda: []),
    "binary": (
        stack(
            lambda: L.Embedding(9, 4),
            lambda: L.Conv1D(2, 3, padding="causal", dilation_rate=2),
            L.GlobalMaxPool1D,
            lambda: L.Dense(1, "sigmoid"),
        ),
        (IDS, BINARY),
        "binary_crossentropy",
        lambda: [M.AUC(), M.Precision(), M.F1Score(threshold=0.5), M.R2Score(), M.BinaryIoU()],
    ),
}


@pytest.mark.parametrize("name", KERAS)
def test_usual_keras_models_and_metrics_are_averaged(name):
    body, specs, loss, metrics = KERAS[name]
    x = keras.Input(specs[0].shape, dtype=specs[0].dtype)
    model = keras.Model(x, body(x))
    model.compile("sgd", loss, metrics=metrics())
    converter = KerasFrontend(model, None).converter(schema := Schema(specs))
    spec = converter.training(converter.evaluation(None), None, own_optimizer=True)
    parts = DataParallel(Batching(schema, 8, 4))._reductions(spec)[0]
    assert parts.obstacle is None
    assert parts.has_batch_norm == (name == "convnet")
