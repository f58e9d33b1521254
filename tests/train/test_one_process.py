"""Any number of workers gives the result of one process."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.data.batches import planned_batches
from tests.harness import (
    RATE,
    assert_same,
    classification,
    classifier,
    cross_entropy,
    dataset_of,
    in_memory,
    in_one_process,
    in_order,
    logits_of,
    on_spark,
    optimizer_of,
    values,
    weight,
)
from tfspark import (
    SGD,
    Adagrad,
    Adam,
    MaxEpoch,
    MaxIteration,
    TFDataset,
    TFSparkWarning,
)
from tfspark.data.sampler import BatchSampler

pytestmark = pytest.mark.usefixtures("without_spark")

every_count = pytest.mark.parametrize("workers", [1, 2, 3])


@every_count
@pytest.mark.parametrize(
    ("partitions", "batch_size"),
    [
        pytest.param([0, 41, 0, 1, 3], 10, id="lopsided, with a short last batch"),
        pytest.param([0, 2], 32, id="fewer records than workers"),
        pytest.param([5], 1, id="one row a step"),
    ],
)
def test_partitions_and_batches(sc, workers, partitions, batch_size):
    arrays = classification(sum(partitions))
    found = on_spark(classifier, dataset_of(sc, arrays, batch_size, partitions), workers)
    assert_same(found, in_one_process(classifier, arrays, in_order(sum(partitions), batch_size)))


@every_count
def test_seeded_shuffling_with_adam(sc, workers):
    arrays = classification(50)
    dataset = dataset_of(sc, arrays, 16, [7, 43], shuffle=True, seed=3)
    batches = [
        rows for epoch in (0, 1) for rows in planned_batches(BatchSampler(50, 16, 1, 3), epoch)
    ]
    expected = in_one_process(classifier, arrays, batches, tf.train.AdamOptimizer(0.01).minimize)
    assert_same(on_spark(classifier, dataset, workers, method=Adam(0.01)), expected)


@every_count
def test_a_worker_with_one_row_and_a_bare_squeeze(workers):
    features, labels = classification(13)
    dataset = in_memory((features, labels[:, None]), 4)
    with pytest.warns(TFSparkWarning):
        found = on_spark(lambda x, y: classifier(x, tf.squeeze(y)), dataset, workers)
    assert_same(found, in_one_process(classifier, (features, labels), in_order(13, 4)))


def masked_arrays():
    mask = np.random.default_rng(1).choice([0, 0, 1, 2.5], 30).astype(np.float32)
    mask[:8:2] = 0  # all of one worker's rows
    mask[8:16] = 0  # a whole batch
    return *classification(30), mask


def masked(x, y, mask):
    logits = logits_of(x)
    decay = 0.1 * tf.nn.l2_loss(tf.trainable_variables()[0])
    return tf.losses.sparse_softmax_cross_entropy(y, logits, weights=mask) + decay


def two_masks_and_a_mean(x, y, mask):
    logits = logits_of(x)
    tf.losses.sparse_softmax_cross_entropy(y, logits, weights=mask)
    tf.losses.mean_squared_error(x[:, :3], logits, weights=tf.cast(x[:, :3] > 0, tf.float32))
    return tf.losses.get_total_loss() + tf.reduce_mean(tf.abs(logits))


@every_count
@pytest.mark.parametrize("model", [masked, two_masks_and_a_mean])
def test_masked_losses(workers, model):
    arrays = masked_arrays()
    found = on_spark(model, in_memory(arrays, 8), workers)
    assert_same(found, in_one_process(model, arrays, in_order(30, 8)))


def test_a_mean_over_selected_records():
    def model(x, y, mask):
        return classifier(tf.boolean_mask(x, mask > 0), tf.boolean_mask(y, mask > 0))

    arrays = masked_arrays()
    arrays[2][:20:2] = 0
    found = on_spark(model, in_memory(arrays, 20), 2)
    assert_same(found, in_one_process(model, arrays, in_order(30, 20)))


def test_a_worker_whose_own_mean_would_be_nan():
    def model(x, y, mask):
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits_of(x))
        return tf.reduce_sum(each * mask) * tf.reciprocal(tf.reduce_sum(mask))

    arrays = masked_arrays()
    arrays[2][:20:2] = 0
    found = on_spark(model, in_memory(arrays, 20), 2)
    assert_same(found, in_one_process(model, arrays, in_order(30, 20)))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hard_coded_batch_size(workers):
    arrays = masked_arrays()
    dataset = in_memory(arrays, 13, hard_code_batch_size=True)
    found = on_spark(lambda x, y, mask: masked(tf.reshape(x, [4, 4]), y, mask), dataset, workers)
    assert_same(found, in_one_process(masked, arrays, in_order(30, 13)))


def test_a_graph_with_tfparks_batch_size_built_in():
    arrays = classification(17)
    with pytest.warns(TFSparkWarning):
        found = on_spark(
            lambda x, y: classifier(tf.reshape(x, [4, 4]), y), in_memory(arrays, 12), None
        )
    assert_same(found, in_one_process(classifier, arrays, in_order(17, 12)))


@pytest.mark.parametrize(
    ("rows", "use_resource", "method", "reference"),
    [
        (10, True, SGD(RATE), tf.train.GradientDescentOptimizer(RATE)),
        (30_000, True, SGD(RATE), tf.train.GradientDescentOptimizer(RATE)),
        (30_000, False, Adagrad(RATE), tf.train.AdagradOptimizer(RATE, 1e-20)),
        (30_000, True, Adam(0.01), tf.train.AdamOptimizer(0.01)),
    ],
)
def test_sparse_gradients(rows, use_resource, method, reference):
    def model(ids, y):
        table = weight("table", rows, 4, use_resource=use_resource)
        return classifier(tf.reduce_mean(tf.nn.embedding_lookup(table, ids), 1), y)

    ids = np.random.default_rng(0).integers(10, size=(25, 3)) * (rows // 10)
    arrays = ids, classification(25)[1]
    found = on_spark(model, in_memory(arrays, 8), 3, method=method)
    assert_same(found, in_one_process(model, arrays, in_order(25, 8), reference.minimize))


@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({"clip_value": 0.02}, lambda gs: [tf.clip_by_value(g, -0.02, 0.02) for g in gs]),
        ({"clip_norm": 0.1}, lambda gs: tf.clip_by_global_norm(gs, 0.1)[0]),
        (
            {"clip_value": (0.01, 0.05), "clip_norm": 2},
            lambda gs: tf.clip_by_global_norm([tf.clip_by_value(g, 0.01, 0.05) for g in gs], 2)[0],
        ),
    ],
)
def test_clipping_acts_on_the_whole_batch(options, clip):
    def model(x, y):
        return classifier(x + tf.gather(weight("table", 20_000, 4), y), y)

    def minimize(loss):
        variables = tf.trainable_variables()
        gradients = [tf.convert_to_tensor(g) for g in tf.gradients(loss, variables)]
        return tf.train.GradientDescentOptimizer(RATE).apply_gradients(
            zip(clip(gradients), variables, strict=True)
        )

    arrays = classification(20)
    found = on_spark(model, in_memory(arrays, 8), 2, **options)
    assert_same(found, in_one_process(model, arrays, in_order(20, 8), minimize))


def test_clipping_can_be_set_later():
    dataset = in_memory(classification(20), 8)
    optimizer = optimizer_of(classifier, dataset, num_workers=1)
    optimizer.set_constant_gradient_clipping(-0.02, 0.05)
    optimizer.set_gradient_clipping_by_l2_norm(0.1)
    optimizer.optimize(MaxEpoch(2))
    expected = on_spark(classifier, dataset, 1, clip_value=(-0.02, 0.05), clip_norm=0.1)
    assert_same(values(optimizer.sess), expected, 0)


def test_methods_by_prefix_and_a_frozen_variable():
    def model(x, y):
        return classifier(x @ weight("frozen", 4, 4, trainable=False), y)

    def minimize(loss):
        body, bias, head = tf.trainable_variables()
        adam = tf.train.AdamOptimizer(0.01)
        sgd = tf.train.GradientDescentOptimizer(RATE)
        by_adam, by_sgd = (
            adam.compute_gradients(loss, [body]),
            sgd.compute_gradients(loss, [bias, head]),
        )
        with tf.control_dependencies([gradient for gradient, _ in by_adam + by_sgd]):
            return [adam.apply_gradients(by_adam), sgd.apply_gradients(by_sgd)]

    arrays = classification(20)
    found = on_spark(model, in_memory(arrays, 8), 2, method={"": SGD(RATE), "body/w": Adam(0.01)})
    expected = in_one_process(model, arrays, in_order(20, 8), minimize)
    assert_same(found, expected)
    assert np.array_equal(found["frozen"], expected["frozen"])


@pytest.mark.parametrize("use_resource", [True, False])
def test_state_is_averaged_and_the_global_step_advances(use_resource):
    def model(x, y):
        options = {"trainable": False, "use_resource": use_resource}
        mean, peak = weight("mean", 4, **options), tf.Variable(np.inf, name="peak", **options)
        calls = tf.Variable(0, name="calls", **options)
        updates = [
            tf.assign_sub(mean, 0.1 * (mean - tf.reduce_mean(x, 0))),
            tf.assign_add(calls, 1),
        ]
        for update in (*updates, tf.assign(peak, tf.minimum(peak, 3.0))):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        tf.train.get_or_create_global_step()
        return classifier(x, y)

    def minimize(loss):
        return tf.train.GradientDescentOptimizer(RATE).minimize(loss, tf.train.get_global_step())

    arrays = classification(21)
    found = on_spark(model, in_memory(arrays, 10), 3)
    assert_same(found, in_one_process(model, arrays, in_order(21, 10), minimize))
    assert found["global_step"] == found["calls"] == 6


def test_lookup_tables_reach_the_workers_without_their_files(tmp_path):
    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("ant\nbee\ncafé\n", encoding="utf-8")

    def model(word, y):
        lines = tf.lookup.TextFileIndex
        source = tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
        )
        ids = tf.lookup.StaticVocabularyTable(source, num_oov_buckets=1).lookup(word)
        swap = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer([0, 1, 2], [2, 0, 1]), -1
        )
        return classifier(tf.gather(weight("table", 4, 4), ids), swap.lookup(y))

    arrays = np.array(["ant", "café", "dog", "bee"] * 4, object), classification(16)[1]
    expected = in_one_process(model, arrays, in_order(16, 6))
    optimizer = optimizer_of(model, in_memory(arrays, 6), num_workers=2)
    vocabulary.unlink()
    optimizer.optimize(MaxEpoch(2))
    assert_same(values(optimizer.sess), expected)


def test_padded_sequences(sc):
    def model(tokens, y):
        present = tf.cast(tokens > 0, tf.float32)[..., None]
        return classifier(tf.reduce_sum(tf.gather(weight("table", 9, 4), tokens) * present, 1), y)

    random = np.random.default_rng(0)
    sequences = [random.integers(1, 9, length).tolist() for length in random.integers(0, 6, 20)]
    labels = classification(20)[1]
    rdd = sc.parallelize(list(zip(sequences, labels, strict=True)), 2)
    dataset = TFDataset.from_rdd(rdd, None, [[None], []], [tf.int32, tf.int32], 8, shuffle=False)
    padded = np.array([tokens + [0] * (5 - len(tokens)) for tokens in sequences], np.int32)
    assert_same(
        on_spark(model, dataset, 3), in_one_process(model, (padded, labels), in_order(20, 8))
    )


def test_calls_resume_where_the_last_stopped():
    arrays = classification(30)
    optimizer = optimizer_of(classifier, in_memory(arrays, 8), Adam(0.01), num_workers=2)
    histories = [
        optimizer.optimize(end) for end in (None, MaxIteration(6), MaxEpoch(1), MaxEpoch(3))
    ]
    assert [[(e["epoch"], e["records"]) for e in history.epochs] for history in histories] == [
        [(1, 30)],
        [(2, 16)],
        [],
        [(2, 14), (3, 30)],
    ]
    expected = in_one_process(
        classifier, arrays, in_order(30, 8, 3), tf.train.AdamOptimizer(0.01).minimize
    )
    assert_same(values(optimizer.sess), expected)


def test_the_same_seed_gives_the_same_bits_even_with_dropout():
    def model(x, y):
        return cross_entropy(y, logits_of(tf.nn.dropout(x, rate=0.5)))

    first, again, other = (
        on_spark(model, in_memory(classification(40), 9, shuffle=True, seed=seed), 3)
        for seed in (1, 1, 2)
    )
    assert_same(again, first, 0)
    assert not np.array_equal(other["head/w"], first["head/w"])


@pytest.mark.parametrize("is_per_record", [True, False])
def test_draws_differ_between_calls_and_between_workers_only_if_per_record(is_per_record):
    def model(slot):
        """Under SGD(2), each step subtracts a worker's draw from the element of its own record."""
        draw = tf.random.uniform(tf.shape(slot) if is_per_record else [], seed=1)
        return tf.reduce_mean(tf.gather(tf.Variable([0.0, 0.0], name="w"), slot) * draw)

    optimizer = optimizer_of(model, in_memory([np.arange(2)], 2), SGD(2), num_workers=2)
    optimizer.optimize(MaxEpoch(1))
    first = values(optimizer.sess)["w"]
    optimizer.optimize(MaxEpoch(2))
    draws = [*first, *(values(optimizer.sess)["w"] - first)]
    assert len(set(np.round(draws, 4))) == (4 if is_per_record else 2)


def test_a_gradient_of_several_chunks():
    def model(x, y):
        return classifier(
            tf.tanh(x @ weight("wide", 4, 300_000)) @ weight("back", 300_000, 4) / 500, y
        )

    arrays = classification(8)
    assert_same(
        on_spark(model, in_memory(arrays, 4), 2), in_one_process(model, arrays, in_order(8, 4))
    )
