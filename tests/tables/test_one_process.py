"""Tables that are split over threads train as in one process, or stay replicated."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from pyspark.ml.linalg import Vectors

from tests.frontends.keras.twins import assert_same_variables, twins
from tests.harness import assert_same, in_one_process, in_order, weight
from tests.worker.team import Job, train_graph, train_keras
from tfspark import (
    SGD,
    Adagrad,
    Adam,
    MaxEpoch,
    TFDataset,
    TFOptimizer,
    TrainingError,
    ZooOptimizer,
)
from tfspark.compiler.step_spec import SendBucket
from tfspark.data.schema import FieldSpec, Schema
from tfspark.optim.clipping import Clipping

RECORDS, ROWS = 18, 61  # the last batch has two records
RANDOM = np.random.default_rng(0)
IDS = (RANDOM.zipf(1.3, (RECORDS, 3)) % ROWS).astype(np.int32)
Y = RANDOM.normal(size=(RECORDS, 1)).astype(np.float32)
JOB, BATCHES = Job.of((IDS, Y)), in_order(RECORDS, 8)
K, OLD, TF1 = keras.optimizers, tf_keras.optimizers, tf.train

KERAS_OPTIMIZERS = [
    (keras, lambda: K.Adagrad(0.1)),
    (keras, lambda: K.AdamW(0.1, epsilon=1e-3, weight_decay=0.1)),
    (keras, lambda: K.RMSprop(0.01, momentum=0.5, epsilon=1e-3)),
    (keras, lambda: K.SGD(0.1, 0.9, use_ema=True, ema_overwrite_frequency=2)),
    (keras, lambda: K.Adagrad(0.1, global_clipnorm=0.05)),
    (keras, lambda: K.Adamax(0.1, epsilon=1e-3, clipvalue=0.01)),
    (keras, lambda: K.Lamb(0.1, epsilon=1e-3)),
    (keras, lambda: K.Adafactor(0.1)),
    (keras, lambda: K.Ftrl(0.1, l1_regularization_strength=0.01)),
    (keras, lambda: K.Adam(0.1, epsilon=1e-3, gradient_accumulation_steps=2)),
    (keras, lambda: K.LossScaleOptimizer(K.Adagrad(0.1), 2.0**127, dynamic_growth_steps=2)),
    (tf_keras, lambda: OLD.Adam(0.1, epsilon=1e-3, clipnorm=0.05)),
    (tf_keras, lambda: OLD.legacy.Adagrad(0.1)),
    (tf_keras, lambda: OLD.legacy.Adam(0.1, epsilon=1e-3)),
]


def fit(model, arrays):
    for rows in BATCHES:
        model.train_on_batch(*(array[rows] for array in arrays))


@pytest.mark.parametrize("seed", range(len(KERAS_OPTIMIZERS)))
def test_random_keras_models_with_skewed_ids(seed):
    (package, optimizer), rng = KERAS_OPTIMIZERS[seed], np.random.default_rng(seed)
    shapes = [(int(rng.integers(1000, 1100)), int(rng.integers(1, 5))) for _ in range(2)]
    ids = (rng.zipf(1.2, (RECORDS, 4)) % min(shapes)[0] - 1).clip(0).astype(np.int32)
    workers = 2 + seed % 3

    def make():
        x, layers = package.Input((4,), dtype="int32"), package.layers
        shared, other = (layers.Embedding(*shape) for shape in shapes)
        found = [shared(x[:, 0]), shared(x[:, 1]), layers.Flatten()(other(x[:, 1:]))]
        model = package.Model(x, layers.Dense(1)(layers.concatenate(found)))
        model.compile(optimizer(), "mse")
        return model

    ours, theirs = twins(make, package)
    assert len(train_keras(ours, Job.of((ids, Y), workers=workers)).split) == 2
    fit(theirs, (ids, Y))
    assert_same_variables(ours.weights, theirs.weights, 2e-5)
    states = (each.optimizer.variables for each in (ours, theirs))
    assert_same_variables(*(each() if callable(each) else each for each in states), 2e-5)


def looked_up(ids, y, use_resource=True):
    rows = tf.gather(weight("table", ROWS, 2, use_resource=use_resource), ids)
    biases = tf.gather(weight("biases", ROWS, use_resource=use_resource), ids[:, :1])
    return tf.losses.mean_squared_error(y, tf.reshape(rows, [-1, 6]) @ weight("w", 6, 1) + biases)


def on_workers(model, job=JOB, method=None, optimizer=None):
    minimize = optimizer and ZooOptimizer(optimizer).minimize
    return train_graph(lambda fed: model(*fed.inputs), job, method, minimize)


def densely(optimizer, change=lambda gradients: gradients):
    def minimize(loss):
        gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
        gradients = change(list(map(tf.convert_to_tensor, gradients)))
        return optimizer.apply_gradients(zip(gradients, variables, strict=True))

    return minimize


@pytest.mark.parametrize(("workers", "use_resource"), [(1, True), (2, False), (4, True)])
@pytest.mark.parametrize(
    ("method", "minimize"),
    [
        (SGD(0.1), TF1.GradientDescentOptimizer(0.1).minimize),
        (Adam(0.1, epsilon=1e-3), densely(TF1.AdamOptimizer(0.1, epsilon=1e-3))),
        (None, TF1.MomentumOptimizer(0.1, 0.9).minimize),
        (None, TF1.AdamOptimizer(0.1, epsilon=1e-3).minimize),
    ],
)
def test_graphs(method, minimize, workers, use_resource):
    def model(ids, y):
        return looked_up(ids, y, use_resource)

    own = None if method else minimize.__self__
    found, plan = on_workers(model, JOB._replace(workers=workers), method, own)
    assert plan.split == ({"table", "biases"} if workers > 1 else set())
    assert_same(found, in_one_process(model, (IDS, Y), BATCHES, minimize))


@pytest.mark.parametrize("bounds", [(-0.1, 0.1), (0.01, 0.1)])
def test_clipping_sees_the_whole_gradient(bounds):
    def clipped(gradients):
        return tf.clip_by_global_norm([tf.clip_by_value(g, *bounds) for g in gradients], 0.2)[0]

    found, plan = on_workers(looked_up, JOB._replace(clipping=Clipping(bounds, 0.2)), SGD(0.5))
    minimize = densely(TF1.GradientDescentOptimizer(0.5), clipped)
    assert plan.split
    assert_same(found, in_one_process(looked_up, (IDS, Y), BATCHES, minimize))


def embedding(optimizer, **options):
    layers = [keras.layers.Embedding(ROWS, 2, **options), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


SIZES = [(61, 2), (7, 2), (30, 2), (40, 3), (5, 3), (4, 1)]  # the last is too small to split
COLUMNS = np.stack([RANDOM.zipf(1.3, RECORDS) % rows for rows, _ in SIZES], 1).astype(np.int32)


def wide(optimizer, package=keras, frozen=()):
    x, layers = package.Input((len(SIZES),), dtype="int32"), package.layers
    tables = [layers.Embedding(*size, trainable=n not in frozen) for n, size in enumerate(SIZES)]
    found = [table(x[:, n]) for n, table in enumerate(tables)]
    model = package.Model(x, layers.Dense(1)(layers.concatenate([*found, tables[0](x[:, 1])])))
    model.compile(optimizer, "mse")
    return model


def stacks(plan):
    return sorted(each.shape for each in plan.step.split.stacks)


@pytest.mark.parametrize(
    ("package", "optimizer", "frozen", "expected"),
    [
        (keras, lambda: K.Adagrad(0.3), (), [(45, 3), (98, 2)]),
        (keras, lambda: K.Adagrad(0.3, clipvalue=0.02), (), [(45, 3), (98, 2)]),
        (
            keras,
            lambda: K.SGD(K.schedules.CosineDecay(0.3, 5)),
            (1, 2),
            [(37, 2), (45, 3), (61, 2)],
        ),
        (keras, lambda: K.SGD(0.1, 0.9), (), [(30, 2), (40, 3), (61, 2)]),
        (tf_keras, lambda: OLD.legacy.Adagrad(0.3), (), [(45, 3), (98, 2)]),
    ],
)
@pytest.mark.parametrize("workers", [2, 3])
def test_tables_with_the_same_update_share_it(package, optimizer, frozen, expected, workers):
    ours, theirs = twins(lambda: wide(optimizer(), package, frozen), package)
    assert stacks(train_keras(ours, Job.of((COLUMNS, Y), workers=workers))) == expected
    fit(theirs, (COLUMNS, Y))
    assert_same_variables(ours.weights, theirs.weights, 2e-6)


def test_only_the_tables_of_one_optim_method_share_an_update():
    methods = {"": Adam(0.1, lazy=True), "embedding_2/": Adam(0.01, lazy=True)}
    together, alone = twins(lambda: wide("sgd"))
    job = Job.of((COLUMNS, Y), clipping=Clipping(norm=0.5))
    assert stacks(train_keras(together, job, methods)) == [(30, 2), (45, 3), (68, 2)]
    train_keras(alone, job._replace(workers=1), methods)
    assert_same_variables(together.weights, alone.weights, 2e-6)


def test_tables_whose_optimizer_states_differ_in_age_do_not_share_an_update():
    together, alone = twins(lambda: wide("sgd", frozen=[2]))
    for model, workers in (together, 2), (alone, 1):
        dataset = TFDataset.from_ndarrays((COLUMNS, Y), 8, shuffle=False)
        options = {"optimizer": Adam(0.1, lazy=True), "num_workers": workers, "progress": False}
        optimizer = TFOptimizer.from_keras(model, dataset, **options)
        optimizer.optimize(MaxEpoch(1))
        model.trainable = True
        optimizer.optimize(MaxEpoch(2))
    assert_same_variables(together.weights, alone.weights, 2e-6)


def test_an_id_past_its_table_is_not_taken_for_a_row_of_the_next():
    ids = COLUMNS.copy()
    ids[3, 2] = 30
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 30 is not in \[0, 30\)"):
        train_keras(wide("adagrad"), Job.of((ids, Y), workers=2))


@pytest.mark.parametrize("clipping", [Clipping(), Clipping(norm=0.05)])
def test_a_frequent_id_travels_once_although_keras_squares_each_use(clipping):
    together, alone = twins(lambda: embedding(K.Adagrad(0.3)))
    plan = train_keras(together, JOB._replace(clipping=clipping))
    train_keras(alone, JOB._replace(clipping=clipping, workers=1))
    assert [each.has_squares for each in plan.program.stages[0].exchange.routed] == [True]
    assert_same_variables(together.weights, alone.weights, 1e-6)


@pytest.mark.parametrize(
    ("options", "is_split"),
    [
        ({"trainable": False}, True),
        ({"embeddings_constraint": keras.constraints.MaxNorm(0.1, axis=0)}, True),
        ({"embeddings_constraint": keras.constraints.UnitNorm(axis=1)}, True),
        ({"dtype": "mixed_bfloat16"}, True),
        ({"embeddings_regularizer": "l2"}, False),
    ],
)
def test_other_embeddings(options, is_split):
    ours, theirs = twins(lambda: embedding(K.SGD(0.1), **options))
    assert bool(train_keras(ours, JOB).split) == is_split
    fit(theirs, (IDS, Y))
    assert_same_variables(ours.weights, theirs.weights, 1e-3 if "dtype" in options else 1e-6)


def as_sparse(ids):
    places = tf.where(ids > 1)
    return tf.SparseTensor(places, tf.gather_nd(ids, places), tf.shape(ids, out_type=tf.int64))


def in_a_loop(ids, table):
    return tf.map_fn(lambda own: tf.gather(table, own[0]), ids, tf.float32)


def by_own_rows(ids, table):
    chosen = tf.argmax(tf.gather(table, ids[:, 0]), axis=1)
    return tf.gather(table, chosen)


USES = {
    "multi-hot": (lambda ids, t: tf.nn.safe_embedding_lookup_sparse(t, as_sparse(ids)), True),
    "positions": (lambda ids, t: tf.gather(t, ids[:, 0]) * tf.gather(t, tf.range(2))[1], True),
    "one row": (lambda ids, t: tf.gather(t, ids[:, 0]) * tf.gather(t, 7), True),
    "max norm": (lambda ids, t: tf.nn.embedding_lookup(t, ids[:, 0], max_norm=0.5), True),
    "reversed batch": (lambda ids, t: tf.gather(t, tf.reverse(ids[:, 0], [0])), True),
    "batch norm": (lambda ids, t: (e := tf.gather(t, ids[:, 0])) - tf.reduce_mean(e, 0), True),
    "tied output": (lambda ids, t: tf.gather(t, ids[:, 0]) @ tf.matmul(t, t, True) / 9, False),
    "columns": (lambda ids, t: tf.gather(t, ids[:, 0]) * tf.gather(t, 1, axis=1)[3], False),
    "scaled first": (lambda ids, t: tf.gather(tf.tanh(t), ids[:, 0]), False),
    "in a loop": (in_a_loop, False),
    "ids from rows": (by_own_rows, False),
}


@pytest.mark.parametrize("name", USES)
def test_each_use_is_split_or_stays_replicated(name):
    use, is_split = USES[name]

    def model(ids, y):
        return tf.reduce_mean(tf.square(use(ids, weight("table", ROWS, 2)) - tf.tile(y, [1, 2])))

    found, plan = on_workers(model, optimizer=TF1.AdagradOptimizer(0.3))
    assert bool(plan.split) == is_split
    assert_same(found, in_one_process(model, (IDS, Y), BATCHES, TF1.AdagradOptimizer(0.3).minimize))


def test_a_sampled_softmax_draws_its_ids_once():
    def model(ids, _):
        hidden = tf.gather(weight("inputs", ROWS, 2), ids[:, 0])
        outputs = weight("outputs", ROWS, 2), weight("biases", ROWS)
        labels = tf.cast(ids[:, 1:2], tf.int64)
        return tf.reduce_mean(tf.nn.sampled_softmax_loss(*outputs, labels, hidden, 5, ROWS))

    found, plan = on_workers(model, method=Adagrad(0.3))
    assert plan.split == {"inputs", "outputs", "biases"}
    assert_same(found, on_workers(model, JOB._replace(workers=1), Adagrad(0.3))[0])


def test_a_sparse_first_layer():
    size = 1 << 15
    vectors = [Vectors.sparse(size, {int(each) * 500: 0.5 for each in own[1:]}) for own in IDS]
    schema = Schema((FieldSpec("x", (size,), "float32"), FieldSpec("y", (1,), "float32")))

    def make():
        model = keras.Sequential([keras.Input((size,), sparse=True), keras.layers.Dense(1)])
        model.compile(K.Adam(0.1, epsilon=1e-3), "mse")
        return model

    ours, theirs = twins(make)
    assert train_keras(ours, Job(schema, list(zip(vectors, Y, strict=True)))).split
    fit(theirs, (np.stack([each.toArray() for each in vectors]), Y))
    assert_same_variables(ours.weights, theirs.weights, 1e-5)


def test_a_gradient_that_only_an_owner_sees_to_be_infinite_stops_all_workers():
    def model(ids, y):
        rows = tf.gather(tf.get_variable("table", initializer=tf.zeros([ROWS])), ids[:, :1])
        return tf.reduce_mean(tf.sqrt(rows) * y)

    with pytest.raises(TrainingError, match="a gradient is not finite at step 1"):
        on_workers(model, method=SGD(0.1))


def test_with_sharded_weights_that_travel_while_the_graph_computes():
    def make():
        wide = [keras.layers.Dense(units, "tanh") for units in (600, 600)]
        layers = [keras.layers.Flatten(), keras.layers.BatchNormalization(), *wide]
        table, last = keras.layers.Embedding(ROWS, 2), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((3,), dtype="int32"), table, *layers, last])
        model.compile(K.SGD(0.001, 0.5), "mse")
        return model

    ours, theirs = twins(make)
    plan = train_keras(ours, JOB._replace(workers=2))
    assert plan.split
    assert plan.sharded
    assert any(isinstance(call, SendBucket) for call in plan.program.calls.values())
    fit(theirs, (IDS, Y))
    assert_same_variables(ours.weights, theirs.weights, 1e-5)


class TwoUpdates(keras.Model):
    """The first table is read again after its update, so only the second can be split."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (keras.layers.Embedding(ROWS, 1) for _ in range(2))
        self.other = K.Adagrad(0.3)

    def call(self, ids):
        return self.first(ids[:, 0])

    def train_step(self, data):
        ids, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape(persistent=True) as tape:
            rows = self.second(ids[:, 1])
            loss = tf.reduce_mean(tf.square(self(ids) + rows - y))
        self.optimizer.apply(tape.gradient(loss, self.first.weights), self.first.weights)
        with tape:
            later = tf.reduce_mean(tf.square(self(ids) - rows))
        self.other.apply(tape.gradient(later, self.second.weights), self.second.weights)
        return {"loss": loss}


def test_a_train_step_with_two_optimizers():
    def make():
        model = TwoUpdates()
        model(IDS), model.second(IDS)
        model.compile(K.SGD(0.3))
        return model

    ours, theirs = twins(make)
    assert len(train_keras(ours, JOB).split) == 1
    fit(theirs, (IDS, Y))
    assert_same_variables(ours.weights, theirs.weights, 1e-6)
