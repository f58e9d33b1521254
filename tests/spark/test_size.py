"""Models, data and graphs at the limits."""

import os
import sys

import pytest

from tests.spark.scripts import executable, run_script

pytestmark = [pytest.mark.cluster, pytest.mark.starts_spark, pytest.mark.timeout(900)]


def test_a_model_of_two_and_a_half_gigabytes_under_the_default_heap(tmp_path):
    run_script(
        """
        sc = init_nncontext({"spark.master": "local[2]"})
        assert sc._jvm.Runtime.getRuntime().maxMemory() <= 2**30
        rows = 8_600_000
        ids = np.arange(32) * (rows // 32)
        (x,) = dataset_of(sc, [ids], 16).tensors
        table = tf.get_variable("table", [rows, 64], initializer=tf.ones_initializer())
        dense = tf.get_variable("dense", [64, 1_200_000], initializer=tf.ones_initializer())
        assert table.shape.num_elements() * 4 > 2**31
        assert (table.shape.num_elements() + dense.shape.num_elements()) * 4 > 2.5e9
        loss = tf.reduce_mean(tf.gather(table, x)) + tf.reduce_mean(dense) * 1e6
        optimizer = TFOptimizer(loss, SGD(16 * 64), num_workers=2)
        optimizer.optimize()
        run = optimizer.sess.run
        np.testing.assert_array_equal(run(tf.gather(table, ids)), 0)
        np.testing.assert_array_equal(run(tf.gather(table, ids + 1)), 1)
        step = 16 * 64 * 1e6 / dense.shape.num_elements()
        np.testing.assert_allclose(run(dense), 1 - 2 * step, rtol=1e-5)

        outputs = tf.gather(table, x)[:, 0] + tf.gather(table, x + 1)[:, 0] + dense[3, -1]
        found = TFPredictor(optimizer.sess, outputs).predict(sc.parallelize(ids, 1)).collect()
        np.testing.assert_allclose(found, np.full(32, 2 - 2 * step), rtol=1e-5)
        """,
        tmp_path,
        timeout=850,
    )


def test_data_four_times_a_workers_memory(tmp_path):
    allowance = 1 << 30
    limited = f'ulimit -d {allowance >> 10}; exec {sys.executable} "$@"'
    run_script(
        f"""
        import resource
        sc = init_nncontext({{"spark.master": "local[2]"}})
        width = 1 << 16
        records = 4 * {allowance} // (4 * width)
        rdd = sc.range(records, numSlices=8).map(lambda n: [np.full(width, n, np.float32)])
        (x,) = TFDataset.from_rdd(rdd, ["x"], [[width]], batch_size=64).tensors
        total = tf.Variable(0.0, dtype=tf.float64)
        loss = -tf.reduce_mean(tf.cast(x[:, -1], tf.float64)) * total
        optimizer = TFOptimizer(loss, SGD(64), num_workers=1)

        def check_allowance():
            assert resource.getrlimit(resource.RLIMIT_DATA)[0] == {allowance}

        optimizer.optimize(with_events(MaxEpoch(1), {{1: check_allowance}}, HERE))
        assert optimizer.sess.run(total) == sum(range(records))
        """,
        tmp_path,
        timeout=850,
        PYSPARK_PYTHON=executable(tmp_path / "python", limited),
    )


def test_constants_too_large_to_ship(tmp_path):
    run_script(
        """
        sc = init_nncontext({"spark.master": "local[1]"})
        (ids,) = dataset_of(sc, [np.arange(9)], 4).tensors
        small = tf.constant(np.ones(250_000_000, np.float32), name="small")
        large = tf.constant(np.ones(300_000_000, np.float32), name="large")
        loss = tf.reduce_mean(tf.gather(small, ids) + tf.gather(large, ids)) * tf.Variable(1.0)
        with pytest.raises(TrainingError, match=r"(?s)2.2 GB.*'large'.*variable.load") as error:
            TFOptimizer(loss, SGD())
        assert_short(error, lines=2)
        """,
        tmp_path,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("megabytes", [30, 100])  # full while converting, and while spooling
def test_a_full_disk(tmp_path, megabytes):
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs disk && exec "$@"'
    run_script(
        """
        sc = init_nncontext({"spark.master": "local[2]", "spark.local.dir": str(HERE / "disk")})
        rdd = sc.range(4000, numSlices=2).map(lambda n: [np.random.default_rng(n).random(2500)])
        (x,) = TFDataset.from_rdd(rdd, ["x"], [[2500]]).tensors
        with pytest.raises(ClusterError, match=r"disk .*spark.local.dir") as error:
            TFOptimizer(tf.reduce_mean(x * tf.Variable(1.0)), SGD()).optimize()
        assert_short(error, lines=1)
        """,
        tmp_path,
        prefix=["unshare", "--mount", "sh", "-c", mount, "sh"],
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_disk_is_named_and_freed_after_it_fails(tmp_path):
    (tmp_path / "disk").mkdir()
    run_script(
        """
        import shutil, subprocess, time

        def mount(options):
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "disk"], check=True)

        def fails(words, act):
            with pytest.raises(ClusterError, match=f"{words}.*spark.local.dir") as error:
                act()
            assert_short(error, lines=1)

        def wait_until_free():
            deadline = time.monotonic() + 10
            while (used := shutil.disk_usage("disk").used) > 5e6:
                assert time.monotonic() < deadline, used
                time.sleep(0.1)

        def records(megabytes):
            rdd = sc.range(100 * megabytes, numSlices=2)
            rdd = rdd.map(lambda n: [np.random.default_rng(n).random(2500)])
            return TFDataset.from_rdd(rdd, ["x"], [[2500]], [tf.float32])

        def train(dataset):
            with tf.Graph().as_default():
                loss = tf.reduce_mean(dataset.tensors[0] * tf.Variable(1.0))
                TFOptimizer(loss, SGD(), num_workers=2).optimize()

        settings = {"spark.master": "local[2]", "spark.local.dir": str(HERE / "disk")}
        mount("ro,size=100m")
        fails("Read-only", lambda: init_nncontext(settings))
        mount("remount,rw,size=100m")
        sc = init_nncontext(settings)
        fails("filled up", lambda: TFDataset.from_ndarrays(np.ones((70_000, 500), "float32")))
        wait_until_free()
        for megabytes in (120, 60, 40):  # too much for the cache, the shuffle, and the shards
            dataset = records(megabytes)
            fails("filled up", lambda: train(dataset))
            wait_until_free()
        train(records(10))
        """,
        tmp_path,
        prefix=["unshare", "--mount"],
    )
