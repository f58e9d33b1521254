"""Lengths that vary: padding, ``ragged`` and bucketing."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import RATE, assert_same, on_spark, optimizer_of, values, weight
from tfspark import MAE, SGD, Loss, MaxEpoch, MaxIteration, TFDataset, TFOptimizer
from tfspark.data.blocks import to_blocks
from tfspark.data.bucket_sampler import BucketBatchSampler, Bucketing
from tfspark.data.encoding import encode_segment, layout_of
from tfspark.data.sharding import BucketLayout, SegmentBuckets, Sharder
from tfspark.dataset import distributed
from tfspark.errors import TrainingError
from tfspark.spark.sources.schema_parsing import flat_schema

RANDOM = np.random.default_rng(0)
SEQUENCES = [RANDOM.normal(size=(n, 2)).astype(np.float32) for n in RANDOM.integers(0, 9, 26)]
BUCKETS = {"bucket_by": "x", "bucket_boundaries": [2, 5, 100]}


def sequences(sc, records=SEQUENCES, **options):
    rdd = sc.parallelize([[each] for each in records], 3)
    return TFDataset.from_rdd(rdd, ["x"], [[None, 2]], [tf.float32], 8, val_rdd=rdd, **options)


def unmasked(x):
    """Padding counts in this loss, so it tells how far each batch was padded."""
    return tf.losses.mean_squared_error(tf.ones_like(x[..., 0]), score(x))


def score(x):
    return tf.reduce_sum(x * weight("w", 2), -1) + weight("b")


def padded(batch):
    longest = max(map(len, batch))
    return np.stack([np.pad(each, [(0, longest - len(each)), (0, 0)]) for each in batch])


def by_hand(model, shape, batches):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, shape)
        step = tf.train.GradientDescentOptimizer(RATE).minimize(model(x))
        session.run(tf.global_variables_initializer())
        for batch in batches:
            session.run(step, {x: batch})
        return values(session)


def test_padding_is_to_the_longest_of_the_whole_batch(sc):
    batches = [padded(SEQUENCES[start : start + 8]) for start in range(0, 26, 8)] * 2
    found = on_spark(unmasked, sequences(sc, shuffle=False), 3)
    assert_same(found, by_hand(unmasked, [None, None, 2], batches))


def test_a_batch_is_new_memory():
    schema = flat_schema(None, [[2], [None]], None)
    (block,) = to_blocks(schema, [([1, 2], [3]), ([4, 5], [6])])
    for column in block.columns:
        first, second = column.batch(np.arange(2)), column.batch(np.arange(2))
        assert not np.shares_memory(first, second)
        assert not np.shares_memory(first, column.values)


@pytest.mark.parametrize("shape", [[None], [None, 2], [None, None], [2, None, 3], [2]])
def test_ragged_is_the_records_without_their_padding(sc, graph, shape):
    lengths = iter([2, 0, 3, 1, 0, 2])
    sizes = [[next(lengths) if size is None else size for size in shape] for _ in range(3)]
    records = [np.arange(np.prod(size)).reshape(size) for size in sizes]  # real zeros among them
    dataset = TFDataset.from_rdd(sc.emptyRDD(), ["x"], [shape], [tf.int64])
    ragged, fed = dataset.ragged("x"), dataset._placeholders()
    (block,) = to_blocks(distributed(dataset).schema, [[record] for record in records])
    feeds = {fed.inputs[0]: block.columns[0].batch(np.arange(3)), fed.shapes[0]: sizes}
    with tf.Session() as session:
        assert session.run(ragged, feeds).to_list() == [record.tolist() for record in records]


def test_a_ragged_input_can_be_fed_by_hand(sc, graph):
    ragged = TFDataset.from_rdd(sc.emptyRDD(), ["x"], [[None]], [tf.int64]).ragged("x")
    with tf.Session() as session:
        lengths = session.run(
            ragged.row_lengths(), {ragged: tf.ragged.constant_value([[7, 8], []])}
        )
    assert lengths.tolist() == [2, 0]


@pytest.mark.parametrize("is_hard_coded", [False, True])
def test_a_loss_over_a_list_of_outputs_and_one_table_of_boxes(sc, graph, is_hard_coded):
    """The first batch has no boxes, and workers have different numbers in the others."""
    counts = [0] * 9 + [0, 3, 0, 1, 0, 0, 2, 0, 5] + [1, 0]
    images = RANDOM.normal(size=(20, 4)).astype(np.float32)
    boxes = [RANDOM.normal(size=(n, 5)).astype(np.float32) for n in counts]

    def predict(image):
        return [image @ weight(f"scale{n}", 4, 5) for n in range(3)]

    def errors(prediction, target):
        rows = tf.cast(target[:, 0], tf.int32)
        return tf.add_n([tf.gather(each, rows) for each in prediction]) - target[:, 1:]

    def table(part):
        rows = [[row, *box] for row, own in enumerate(boxes[part]) for box in own]
        return np.reshape(rows, (-1, 6))

    rdd = sc.parallelize(zip(images, [{"boxes": own} for own in boxes], strict=True), 2)
    dataset = TFDataset.from_rdd(
        rdd,
        features=(tf.float32, [4]),
        labels={"boxes": (tf.float32, [None, 5])},
        batch_size=9,
        val_rdd=rdd,
        shuffle=False,
        hard_code_batch_size=is_hard_coded,
    )
    ragged = dataset.ragged("boxes")
    target = tf.concat([tf.cast(ragged.value_rowids(), tf.float32)[:, None], ragged.values], 1)
    missed = errors(predict(dataset.feature_tensors), target)
    count = tf.cast(tf.reduce_sum(ragged.row_lengths()), tf.float32)
    loss = tf.div_no_nan(tf.reduce_sum(missed**2), count)
    arguments = loss, SGD(RATE), None, missed, 0 * missed, [MAE(), Loss()]
    options = {"num_workers": 2, "progress": False}
    if is_hard_coded:  # a graph of 3 rows does not say which of 9 the gather would read
        with pytest.raises(TrainingError, match="the loss needs all 9 records of a batch at once"):
            TFOptimizer(*arguments, **options).optimize()
        options["ignore"] = ["summed-loss"]
    optimizer = TFOptimizer(*arguments, **options)
    (epoch,) = optimizer.optimize().epochs

    with tf.Graph().as_default(), tf.Session() as session:
        image, target = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 6])
        missed = errors(predict(image), target)
        step = tf.train.GradientDescentOptimizer(RATE).minimize(5 * tf.reduce_mean(missed**2))
        session.run(tf.global_variables_initializer())
        for part in (slice(9, 18), slice(18, 20)):
            session.run(step, {image: images[part], target: table(part)})
        assert_same(values(optimizer.sess), values(session))
        left = session.run(missed, {image: images, target: table(slice(20))})
    assert epoch["MAE"] == pytest.approx(np.abs(left).mean(), rel=1e-5)
    assert epoch["Loss"] == pytest.approx(5 * np.mean(left**2), rel=1e-5)


def bucketed_batches(buckets, batch_size, workers, seed, epoch):
    """For each step, each worker's records."""
    sampler = BucketBatchSampler(
        tuple(np.bincount(buckets, minlength=4).tolist()), batch_size, workers, seed
    )
    indices, steps = sampler.indices(buckets, np.zeros(4, int)), [[] for _ in range(sampler.steps)]
    for rank in range(workers):
        own = np.flatnonzero(sampler.owners(indices) == rank)
        order = own[np.argsort(indices[own])][sampler.epoch_order(rank, epoch)]
        for step, (_, span) in zip(steps, sampler.schedule(rank, epoch), strict=True):
            step.append(order[span].tolist())
    return sampler, steps


def joined(step):
    return sorted(record for part in step for record in part)


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=80).map(np.array),
    st.integers(1, 12),
    st.integers(1, 5),
    st.none() | st.integers(0, 2**63),
    st.integers(0, 3),
)
def test_a_bucket_sampler(buckets, batch_size, workers, seed, epoch):
    sampler, steps = bucketed_batches(buckets, batch_size, workers, seed, epoch)
    batches = list(map(joined, steps))
    assert joined(batches) == list(range(len(buckets)))
    assert all(len(set(buckets[batch])) == 1 for batch in batches)
    assert [rows for rows, _ in sampler.schedule(0, epoch)] == list(map(len, batches))
    assert sum(len(batch) < batch_size for batch in batches) <= len(set(buckets))
    assert all(step[0] for step in steps)  # worker 0's weights are the ones that are kept
    assert sampler.row_counts() == {len(part) for step in steps for part in step} - {0}
    assert batches == list(map(joined, bucketed_batches(buckets, batch_size, 1, seed, epoch)[1]))


def test_buckets_take_turns_and_in_a_new_order_each_epoch():
    buckets = np.repeat(np.arange(4), 100)
    launch_config = [
        [buckets[step[0][0]] for step in bucketed_batches(buckets, 10, 1, seed, epoch)[1]]
        for seed, epoch in [(None, 0), (1, 0), (1, 1)]
    ]
    assert launch_config[0] == [0, 1, 2, 3] * 10
    assert launch_config[1] != launch_config[2]
    assert all(len(set(order[:10])) > 2 for order in launch_config)


@pytest.mark.parametrize(("counts", "is_stale"), [([1, 2], False), ([2, 1], True)])
def test_records_that_changed_buckets_are_flagged(counts, is_stale):
    schema = flat_schema(["x"], [[None]], None)
    converted = list(encode_segment(schema, (0,), [[[1]], [[1, 2]], [[3, 4]]], False))
    buckets = BucketLayout(Bucketing(0, 0, (2,)), {(0,): SegmentBuckets(np.array(counts), None)})
    sampler = BucketBatchSampler(tuple(counts), 2, 1, seed=0)
    sharded = Sharder("split", schema, sampler, layout_of(converted[-1:]), buckets).shard(converted)
    assert [chunk.block is None for _, chunk in sharded] == [is_stale]


@pytest.mark.parametrize("has_transform", [False, True])
def test_bucketed_training_is_that_of_one_process_and_resumes(sc, has_transform):
    records, options = SEQUENCES, {}
    if has_transform:  # the lengths are known only once the records are decoded
        records = [each.tobytes() for each in SEQUENCES]
        options = {"transform": lambda record: [np.frombuffer(record[0], "f4").reshape(-1, 2)]}
    dataset = sequences(sc, records, seed=3, **BUCKETS, **options)
    optimizer = optimizer_of(unmasked, dataset, val_method=Loss(), num_workers=3)
    optimizer.optimize(MaxIteration(2))
    history = optimizer.optimize(MaxEpoch(2))

    buckets = np.array([(len(each) >= 2) + (len(each) >= 5) for each in SEQUENCES])
    steps = [step for epoch in (0, 1) for step in bucketed_batches(buckets, 8, 1, 3, epoch)[1]]
    batches = [padded([SEQUENCES[n] for n in joined(step)]) for step in steps]
    expected = by_hand(unmasked, [None, None, 2], batches)
    assert_same(values(optimizer.sess), expected)
    assert history.epochs[-1]["records"] == 26
    held = [
        padded([SEQUENCES[n] for n in step[0]])
        for step in bucketed_batches(buckets, 8, 1, None, 0)[1]
    ]
    losses = [np.mean((x @ expected["w"] + expected["b"] - 1) ** 2) for x in held]
    by_records = np.average(losses, weights=list(map(len, held)))
    assert history.epochs[-1]["Loss"] == pytest.approx(by_records, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": "x"}, "go together"),
        ({"bucket_by": "z", "bucket_boundaries": [2]}, r"one of \['x', 'y'\], not 'z'"),
        ({"bucket_by": "y", "bucket_boundaries": [2]}, "an input whose length varies"),
        ({"bucket_by": "x", "bucket_boundaries": [4, 4]}, "must list rising lengths"),
        ({"bucket_by": "x", "bucket_boundaries": 4}, "must list rising lengths"),
    ],
)
def test_bad_bucketing(sc, options, message):
    with pytest.raises(ValueError, match=message):
        TFDataset.from_rdd(sc.emptyRDD(), ["x", "y"], [[None], [3]], [tf.int32] * 2, **options)
