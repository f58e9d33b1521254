"""Random numbers do not depend on the workers."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import weight
from tests.partitioner.random_losses import records
from tests.partitioner.threads import Trial
from tests.worker.team import Job, train_graph
from tfspark import SGD

random, SEED = tf.random, [3, 4]


def trial_of(draw, width, workers):
    """The gradient shows every number that a record got."""

    def build(x, y):
        numbers = tf.cast(draw([tf.shape(x)[0], width]), tf.float32)
        return tf.reduce_sum(numbers * x[:, :1] * weight("w", width))

    return Trial(build, records(7), workers=workers)


def draws_by_rows(trial):
    return any("draw_own_rows" in each.signature.name for each in trial.graph_def.library.function)


def twice_from_a_generator(shape):
    generator = random.Generator.from_state([2**63 - 9, 5, 6], "philox")
    first = generator.normal(shape)
    with tf.control_dependencies([first]):
        return first * generator.uniform(shape)


COUNTED = {
    "uniform": lambda shape: random.stateless_uniform(shape, SEED),
    "normal": lambda shape: random.stateless_normal(shape, SEED),
    "doubles": lambda shape: random.stateless_normal(shape, SEED, dtype=tf.float64),
    "halves": lambda shape: random.stateless_uniform(shape, SEED, dtype=tf.float16),
    "bfloat16": lambda shape: random.stateless_normal(shape, SEED, dtype=tf.bfloat16),
    "generator": twice_from_a_generator,
}
OTHERS = {
    "truncated": lambda shape: random.stateless_truncated_normal(shape, SEED),
    "integers": lambda shape: random.stateless_uniform(shape, SEED, 0, 9, tf.int32),
    "time-major": lambda shape: tf.transpose(random.stateless_uniform(shape[::-1], SEED)),
    "classes": lambda shape: random.stateless_categorical(
        random.stateless_normal([shape[0], 5], SEED), shape[1], SEED
    ),
}


@pytest.mark.parametrize("width", [5, 4099])
@pytest.mark.parametrize("name", [*COUNTED, *OTHERS])
def test_a_seeded_draw_is_that_of_one_process(name, width):
    trial = trial_of((COUNTED | OTHERS)[name], width, 4).check((7, 3), (2, 3), tolerance=1e-5)
    assert trial.partition.collectives == []
    assert draws_by_rows(trial) == (name in COUNTED and width > 5)


@pytest.mark.parametrize("draw", [random.uniform, random.normal, random.truncated_normal])
def test_a_stateful_draw_is_the_same_on_any_number_of_workers(draw):
    alone = trial_of(draw, 4099, 1).totals(7, 1)[1]
    np.testing.assert_allclose(trial_of(draw, 4099, 4).totals(7, 4)[1], alone, atol=1e-5)
    assert len(set(alone)) > 4000


def test_a_draw_that_is_not_per_record_is_shared():
    build = lambda x: tf.reduce_sum(x * random.uniform([]) * weight("w", 1))  # noqa: E731
    assert len({loss for loss, _ in Trial(build, [np.ones((6, 1), "f")]).by_worker(6, 3)}) == 1


def on_selection(draw):
    def build(x):
        chosen = tf.boolean_mask(x, x > 0)
        return tf.reduce_sum(chosen * draw(tf.shape(chosen)) * weight("w", 1))

    return Trial(build, [np.ones((6, 2), np.float32)])


def test_a_seeded_draw_for_a_selection_is_that_of_one_process():
    on_selection(COUNTED["uniform"]).check()


def test_a_stateful_draw_for_a_selection_stays_split_and_differs_between_workers():
    trial = on_selection(random.uniform)
    assert trial.partition.collectives == []
    assert len({loss for loss, _ in trial.by_worker(6, 3)}) == 3


def test_dropout_without_a_seed_trains_alike_on_one_worker_and_on_several():
    @tf.function(autograph=False)
    def dropped(z):
        return tf.nn.dropout(z, rate=0.5)

    def loss(fed):
        z = fed.inputs[0] @ weight("w", 4, 4)
        step = lambda n, z: (n + 1, z + random.normal(tf.shape(z)))  # noqa: E731
        noisy = tf.while_loop(lambda n, _: n < 2, step, (0, z))[1]
        # The second weight moves only if the two calls draw different masks.
        views = tf.square(dropped(z) - dropped(z)) * weight("difference", 1)
        return tf.reduce_mean(tf.square(noisy - fed.inputs[1]) * random.uniform([]) + views)

    alone, together = (
        train_graph(loss, Job.of(records(10), workers=workers), SGD(0.1))[0] for workers in (1, 3)
    )
    for name, value in alone.items():
        np.testing.assert_allclose(together[name], value, atol=1e-5)
    with tf.Graph().as_default(), tf.Session() as session:
        assert alone["difference"] != session.run(weight("difference", 1).initial_value)
