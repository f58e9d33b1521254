import pytest
import tensorflow.compat.v1 as tf

from tests.partitioner.random_losses import HEADS, KEEP_APART, OPS, composed, random_loss, records
from tests.partitioner.threads import Trial, seeded


@pytest.mark.parametrize("seed", range(len(OPS)))
def test_a_random_loss_and_its_gradients_are_those_of_one_process(seed):
    # Uneven shares, shares of one row, and a batch so short that some shares are empty.
    cases = [(11, 2 + seed % 3), [(5, 4), (2, 3), (7, 1), (3, 3)][seed % 4]]
    Trial(random_loss(seed), records(11, seed)).check(*cases)


@pytest.mark.parametrize("name", KEEP_APART)
def test_an_op_that_keeps_records_apart_needs_no_gather_in_either_pass(name):
    trial = Trial(composed([name, "dense"], "rmse"), records(7)).check()
    assert trial.gathered == []


@pytest.mark.parametrize("head", HEADS)
def test_the_network_under_a_loss_stays_split(head):
    trial = Trial(composed(["convolution", "dense"], head), records(7))
    assert trial.partition.repeated == 0
    assert all(shape[1:] in [(), (1,), (4,)] for shape in trial.gathered)


def test_the_gradient_of_a_diagonal_over_the_batch():
    def loss(x, y, *_):
        scores = tf.tanh(x @ tf.get_variable("w", (4, 4))) @ tf.transpose(y)
        return tf.reduce_mean(tf.einsum("bb->b", scores) * tf.reduce_sum(y, 1))

    Trial(seeded(loss), records(7)).check((6, 2), (7, 3))
