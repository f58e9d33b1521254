"""Training on two hosts, each a network namespace."""

import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import (
    assert_same,
    classification,
    classifier,
    fresh_environment,
    in_one_process,
    in_order,
    weight,
)
from tests.partitioner.random_losses import random_loss, records
from tests.spark.scripts import run_script
from tests.spark.two_hosts import ADDRESSES, CONF, FIRST, NEEDS, SECOND, cluster, is_possible
from tfspark.distributed import host_mesh

pytestmark = [pytest.mark.starts_spark, pytest.mark.timeout(600)]

START = f"""
        sc = init_nncontext({{
            **{CONF},
            "spark.network.timeout": "30s",
            "spark.network.timeoutInterval": "5s",
            "spark.executor.heartbeatInterval": "5s",
            "spark.shuffle.io.maxRetries": "0",
            "spark.tfspark.portRange": "41000-41050",
        }})
"""


@pytest.fixture
def on_cluster(tmp_path):
    if not is_possible():
        pytest.skip(NEEDS)
    with cluster(tmp_path, fresh_environment()):
        yield lambda script: run_script(
            START + script,
            tmp_path,
            prefix=["ip", "netns", "exec", FIRST],
            timeout=550,
            SPARK_LOCAL_IP=ADDRESSES[FIRST],
            PYSPARK_PYTHON=sys.executable,
        )


def wide(features):
    """Its gradient is three chunks and part of a fourth, and is nowhere small."""
    outputs = features @ weight("w", 4, 3 * host_mesh._CHUNK_BYTES // 16 + 1001)
    return tf.reduce_mean(tf.reduce_sum(tf.square(outputs), axis=1)) / 2


MARKER = np.float32(0.6172839)


def marked(x, y):
    """The marker is in a weight that does not move, and in a gradient."""
    still, moving = (tf.Variable(np.full(5000, MARKER), name=name) for name in ("still", "moving"))
    return classifier(x, y) + 0 * tf.reduce_sum(still) + MARKER * tf.reduce_sum(moving)


def test_a_large_gradient_a_partitioned_loss_and_encryption_on_two_hosts(on_cluster, tmp_path):
    result = on_cluster(
        """
        from tests.spark.test_hosts import wide

        def require_two_hosts():
            connections = psutil.Process().net_connections()
            assert any(c.raddr and c.raddr.ip != c.laddr.ip for c in connections)

        dataset = dataset_of(sc, classification(20)[:1], 8)
        optimizer = optimizer_of(wide, dataset, num_workers=2, max_retries=0)
        optimizer.optimize(with_events(MaxEpoch(1), {1: require_two_hosts}, HERE))
        np.savez("wide", **values(optimizer.sess))

        from tests.partitioner.random_losses import random_loss, records
        from tfspark.train.optimizer import run_of

        dataset = dataset_of(sc, records(17), 8)
        optimizer = optimizer_of(random_loss(18), dataset, num_workers=2, max_retries=0)
        assert run_of(optimizer).trainer.train_step.together.marks
        optimizer.optimize(with_events(MaxEpoch(1), {2: require_two_hosts}, HERE))
        np.savez("random", **values(optimizer.sess))

        from tests.spark.test_hosts import MARKER, marked
        from tests.spark.hosts import capture

        for encrypts in (False, True):
            # Spark has started, so only tfspark reads this.
            sc._conf.set("spark.network.crypto.enabled", str(encrypts))
            optimizer = optimizer_of(marked, dataset_of(sc, classification(20), 8), num_workers=2)
            with capture() as packets:
                optimizer.optimize()
            assert any(MARKER.tobytes() * 4 in packet for packet in packets) != encrypts
        np.savez("marked", **values(optimizer.sess))
        """
    )
    assert "training on 2 workers" in result.stderr
    expected = in_one_process(marked, classification(20), in_order(20, 8, 1))
    assert_same(dict(np.load(tmp_path / "marked.npz")), expected)
    expected = in_one_process(wide, classification(20)[:1], in_order(20, 8, 1))
    assert_same(dict(np.load(tmp_path / "wide.npz")), expected)
    expected = in_one_process(random_loss(18), records(17), in_order(17, 8, 1))
    assert_same(dict(np.load(tmp_path / "random.npz")), expected, 1e-4)


@pytest.mark.cluster
def test_training_an_unreachable_peer_and_a_cut_link(on_cluster, tmp_path):
    result = on_cluster(
        f"""
        sc._conf.set("spark.tfspark.heartbeatTimeout", "12s")
        dataset = dataset_of(sc, classification(45), 16)

        def note_connections():
            pairs = [(c.laddr, c.raddr) for c in psutil.Process().net_connections()]
            assert all(other for _, other in pairs), pairs  # none listens
            ports = [(own.port, other.port) for own, other in pairs]
            assert all(any(41000 <= port <= 41050 for port in each) for each in ports), pairs
            assert any(other.ip != own.ip for own, other in pairs)

        optimizer = optimizer_of(classifier, dataset, max_retries=0)
        optimizer.optimize(with_events(MaxEpoch(3), {{2: note_connections}}, HERE))
        np.savez("calm", **values(optimizer.sess))

        sc._conf.set("spark.tfspark.interface", "aaa0")
        both_ends = r"worker . at 10.66.0.. \\(aaa0\\) cannot reach worker . at 10.66.0."
        with pytest.raises(ClusterError, match=both_ends):
            optimizer_of(classifier, dataset).optimize()
        sc._conf.set("spark.tfspark.interface", "")

        def cut_the_link():
            subprocess.run("ip -n {SECOND} link set link0 down".split(), check=True)

        optimizer = optimizer_of(classifier, dataset, model_dir="model")
        # The peer's next gradient may have arrived already, so one more step can end after the
        # cut. That step must not be the sixth, which ends in a checkpoint.
        optimizer.optimize(with_events(MaxEpoch(3), {{4: cut_the_link}}, HERE))
        np.savez("cut", **values(optimizer.sess))
        """
    )
    expected = in_one_process(classifier, classification(45), in_order(45, 16, 3))
    for name in ("calm", "cut"):
        assert_same(dict(np.load(tmp_path / f"{name}.npz")), expected)
    before, _, after = result.stderr.partition("relaunching from step 3")
    assert "training on 2 workers" in before
    assert "training on 1 worker " in after
