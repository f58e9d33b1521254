"""Sparse and ragged tensors, and other selections from the records, stay split."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import weight
from tests.partitioner.random_losses import records
from tests.partitioner.threads import Trial
from tfspark.compiler.loss_reduction import Batching, Reductions
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.partitioner.spec import AllReduce
from tfspark.data.schema import FieldSpec, Schema
from tfspark.graph.placeholders import Placeholders, sparse_batch, unpadded

SIZE, RANDOM = 11, np.random.default_rng(0)
LENGTHS = np.array([3, 0, 1, 5, 0, 2, 4])  # on three workers, the second has no element
PLACES = np.sort([RANDOM.permutation(SIZE)[:5] for _ in LENGTHS])
PLACES[np.arange(5) >= LENGTHS[:, None]] = -1
VALUES = RANDOM.uniform(0.5, 2, PLACES.shape).astype(np.float32)
X, Y = records(7)
CASES = (7, 3), (6, 2), (3, 4)
product, lookup = tf.sparse.sparse_dense_matmul, tf.nn.embedding_lookup_sparse


def error(z, y):
    return tf.reduce_mean(tf.square(z - y))


def columns(x):
    return x.with_values(x.indices[:, 1])


def filled(x):
    return tf.sparse.fill_empty_rows(x, 0)[0]


def rows_of(x):
    return x.indices[:, 0]


def distinct_rows(x, w):
    ids, at = tf.unique(x.indices[:, 1])
    rows = tf.gather(tf.tanh(tf.gather(w, ids)), at)
    return tf.unsorted_segment_sum(rows, rows_of(x), x.dense_shape[0])


SPARSE = {
    "product": product,
    "trained values": lambda x, w: product(x.with_values(tf.tanh(x.values * w[0, 0])), w),
    "dense": lambda x, w: tf.sparse.to_dense(x) @ w,
    "weighted sum": lambda x, w: lookup(w, columns(filled(x)), filled(x), combiner="sum"),
    "weighted mean": lambda x, w: lookup(w, columns(filled(x)), filled(x), combiner="mean"),
    "mean": lambda x, w: lookup(w, columns(filled(x)), None, combiner="mean"),
    "root": lambda x, w: lookup(w, columns(filled(x)), None, combiner="sqrtn", max_norm=0.5),
    "empty rows": lambda x, w: lookup(w, columns(x), x, combiner="sqrtn"),
    "empty rows, unweighted": lambda x, w: lookup(w, columns(x), None, combiner="mean"),
    "safe": lambda x, w: tf.nn.safe_embedding_lookup_sparse(w, columns(x)),
    "safe and weighted": lambda x, w: tf.nn.safe_embedding_lookup_sparse(w, columns(x), x),
    "distinct rows": distinct_rows,
}
SPARSE_MIXES = {
    "row numbers": lambda x, w: product(x.with_values(tf.cast(rows_of(x), tf.float32)), w),
    "distinct ids": lambda x, w: tf.reduce_mean(tf.gather(w, tf.unique(x.indices[:, 1])[0]), 0),
    "their number": lambda x, w: w[0] * tf.to_float(tf.size(tf.unique(x.indices[:, 1])[0])),
    "running sum": lambda x, w: product(x.with_values(tf.cumsum(x.values) / 9), w),
    "next row": lambda x, w: tf.unsorted_segment_sum(
        tf.gather(w, x.indices[:, 1]), (rows_of(x) + 1) % x.dense_shape[0], x.dense_shape[0]
    ),
    "transposed": lambda x, w: product(x, product(x, product(x, w), adjoint_a=True)) / 9,
    "centred": lambda x, w: product(x.with_values(x.values - tf.reduce_mean(x.values)), w),
}


def on_sparse(layer):
    def build(places, values, y):
        return error(layer(sparse_batch(places, values, SIZE), weight("w", SIZE, 4)), y)

    return Trial(build, [PLACES, VALUES, Y]).check(*CASES)


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_layer_needs_no_collective(name):
    trial = on_sparse(SPARSE[name])
    assert (trial.partition.collectives, trial.partition.whole) == ([], set())


@pytest.mark.parametrize("name", SPARSE_MIXES)
def test_a_sparse_tensor_that_is_needed_whole(name):
    on_sparse(SPARSE_MIXES[name])


def embedded(ids, w):
    return tf.gather(w, ids)


RAGGED = {
    "sum": lambda ids, w: tf.reduce_sum(embedded(ids, w), 1),
    "maximum": lambda ids, w: tf.maximum(tf.reduce_max(tf.tanh(embedded(ids, w)), 1), -2),
    "mean": lambda ids, w: tf.reduce_mean(
        embedded(tf.concat([ids, ids.row_lengths()[:, None]], 1), w), 1
    ),
    "from dense": lambda ids, w: tf.reduce_sum(
        embedded(tf.RaggedTensor.from_tensor(ids.to_tensor(-1, shape=[None, 4]), padding=-1), w), 1
    ),
    "padded": lambda ids, w: tf.reduce_sum(embedded(ids, w).to_tensor(shape=[None, 3, 4]), 1),
    "dense layer": lambda ids, w: tf.reduce_sum(
        tf.ragged.map_flat_values(tf.matmul, embedded(ids, w), w[:4]), 1
    ),
    "masked": lambda ids, w: tf.reduce_sum(embedded(tf.ragged.boolean_mask(ids, ids > 3), w), 1),
    "by length": lambda ids, w: (
        tf.reduce_sum(embedded(ids, w), 1) / tf.to_float(ids.row_lengths() + 1)[:, None]
    ),
}
RAGGED_MIXES = {
    "longest": lambda ids, w: tf.reduce_mean(embedded(ids, w).to_tensor(), 1),
    "reversed": lambda ids, w: tf.reduce_sum(embedded(ids[::-1], w), 1),
    "chosen rows": lambda ids, w: tf.reduce_sum(
        embedded(tf.gather(ids, ids.row_lengths() % 3), w), 1
    ),
    "over records": lambda ids, w: tf.reduce_sum(embedded(ids, w), 0)[0],
    "offsets": lambda ids, w: w[0] * tf.to_float(ids.row_splits[1:, None]) / 9,
}


def on_ragged(layer):
    def build(padded, shapes, y):
        ids = unpadded(FieldSpec("ids", (None,), "int64"), padded, shapes)
        return error(layer(ids, weight("w", SIZE, 4)), y)

    return Trial(build, [PLACES, LENGTHS[:, None], Y], open_axes=[1]).check(*CASES)


@pytest.mark.parametrize("name", RAGGED)
def test_a_ragged_layer_needs_no_collective(name):
    trial = on_ragged(RAGGED[name])
    assert (trial.partition.collectives, trial.partition.whole) == ([], set())


@pytest.mark.parametrize("name", RAGGED_MIXES)
def test_a_ragged_tensor_that_is_needed_whole(name):
    on_ragged(RAGGED_MIXES[name])


def on_selection(head):
    def build(x, y, lengths):
        return head(tf.tanh(x @ weight("w", 4, 4)), y, lengths)

    return Trial(build, [X, Y, LENGTHS]).check(*CASES)


def steps(z, lengths):
    return tf.boolean_mask(z, tf.sequence_mask(lengths, 4))


MEANS = {
    "rows": lambda z, y, n: error(tf.boolean_mask(z, n > 0), tf.boolean_mask(y, n > 0)),
    "steps": lambda z, y, n: error(steps(z, n), steps(y, n)),
    "by size": lambda z, y, n: tf.reduce_sum(steps(z, n)) / tf.to_float(tf.size(steps(y, n))),
    "where": lambda z, y, n: tf.reduce_mean(tf.gather_nd(z, tf.where_v2(y > 0))),
    "tf.losses": lambda z, y, n: tf.losses.huber_loss(steps(y, n), steps(z, n)),
    "selected twice": lambda z, y, n: tf.reduce_mean(
        tf.boolean_mask(steps(z, n), steps(y, n) > 0) ** 2
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_a_selection_needs_only_sums(name):
    assert set(on_selection(MEANS[name]).partition.marks.values()) == {AllReduce("Sum")}


def test_selections_of_other_records_are_not_paired_by_each_worker():
    def head(z, y, lengths):
        return error(
            tf.boolean_mask(z, tf.equal(lengths, 3)), tf.boolean_mask(y, tf.equal(lengths, 1))
        )

    on_selection(head)


def test_a_squeeze_sees_the_whole_selection():
    on_selection(lambda z, y, n: tf.reduce_mean(tf.gather(z, tf.squeeze(tf.where_v2(n > 0)))[:, 1]))


def numbers(z):
    return tf.range(tf.shape(z, out_type=tf.int64)[0])


OWN_ELEMENTS = {
    "last step": lambda z, n: tf.gather_nd(z, tf.stack([numbers(z), n % 4], 1)),
    "batch_dims": lambda z, n: tf.gather(z, n % 4, batch_dims=1),
    "scatter": lambda z, n: tf.tensor_scatter_nd_update(
        z, tf.stack([numbers(z), n % 4], 1), z[:, 0] * 2
    )[:, 1],
    "crop": lambda z, n: tf.image.crop_and_resize(
        tf.reshape(z, [-1, 2, 2, 1]),
        tf.to_float(n[:, None]) * [0, 0, 0.1, 0.2],
        tf.range(tf.shape(z)[0]),
        [1, 1],
    )[:, 0, 0, 0],
    "vectorized map": lambda z, n: tf.vectorized_map(lambda row: tf.norm(row), z),
    "top k": lambda z, n: tf.nn.top_k(z, 2)[0][:, 1],
}


@pytest.mark.parametrize("name", OWN_ELEMENTS)
def test_a_record_picks_its_own_elements_without_a_collective(name):
    trial = on_selection(lambda z, y, n: error(OWN_ELEMENTS[name](z, n), y[:, 0]))
    assert trial.partition.collectives == []


def test_a_flat_index_may_reach_the_next_record():
    on_selection(
        lambda z, y, n: error(tf.gather(tf.reshape(z, [-1]), numbers(z) * 2 + n % 3), y[:, 0])
    )


def test_each_worker_keeps_its_rows_of_a_table_that_inputs_share():
    def build(places, values, y):
        w, ids = weight("w", SIZE, 4), tf.maximum(places, 0)
        parts = tf.gather(w, ids[:, 0]), tf.reduce_mean(tf.gather(w, ids[:, 1:]), 1)
        x = sparse_batch(places, values, SIZE)
        bags = tf.unsorted_segment_sum(tf.gather(w, x.indices[:, 1]), rows_of(x), x.dense_shape[0])
        return error(sum(parts) * bags, y)

    trial = Trial(build, [PLACES, VALUES, Y]).check(*CASES)
    assert trial.rows
    assert (trial.partition.collectives, trial.partition.whole) == ([], set())


def is_proved(layer, spec, rows):
    """Whether the proof of means, which leaves the graph as it is, finds the records apart."""
    with tf.Graph().as_default():
        fed = Placeholders([spec, FieldSpec("y", (4,), "float32")], rows)
        x = fed.ragged(0) if spec.varies else fed.sparse(0)
        loss = error(layer(x, weight("w", SIZE, 4)), fed.inputs[1])
    model = ModelSpec(inputs=fed.numbered, loss=loss, open_store=None)
    found = Reductions(model, [loss], Batching(Schema([spec]), 8, 4), is_training=False)
    return found.mean(loss) is None and found.obstacle is None


@pytest.mark.parametrize("rows", [None, 4])
def test_the_proof_of_means_has_the_same_rules(rows):
    sparse, ragged = FieldSpec("x", (SIZE,), "float32"), FieldSpec("x", (None,), "int64")
    proved = {name for name, f in (SPARSE | SPARSE_MIXES).items() if is_proved(f, sparse, rows)}
    assert proved == {name for name in SPARSE if not name.startswith("empty rows")}
    proved = {name for name, f in (RAGGED | RAGGED_MIXES).items() if is_proved(f, ragged, rows)}
    assert proved == set(RAGGED)
