"""The memory that a split table takes."""

import sys

import pytest

from tests.spark.scripts import executable, run_script

pytestmark = [pytest.mark.cluster, pytest.mark.starts_spark, pytest.mark.timeout(900)]


def test_a_worker_holds_its_quarter_and_the_driver_one_copy(tmp_path):
    run_script(
        """
        import keras
        del os.environ["TF_ENABLE_ONEDNN_OPTS"]  # the workers keep their default
        kept = []  # so that no earlier model is freed during a measurement
        init_nncontext({"spark.master": "local[4]"})

        def memory(field):
            return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[1])

        def peaks(rows, optimizer):
            (folder := HERE / f"{rows}-{optimizer}").mkdir()
            before = memory("VmRSS")
            layers = [keras.layers.Embedding(rows, 32), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((), dtype="int64"), *layers])
            model.compile(optimizer, "mse")
            model.optimizer.build(model.trainable_weights)
            kept.append(model)
            Path("/proc/self/clear_refs").write_text("5")  # forget the initializers' peaks
            ids = np.random.default_rng(0).integers(0, rows, 100_000)
            dataset = TFDataset.from_ndarrays((ids, np.ones(len(ids))), 20_000)
            trainer = TFOptimizer.from_keras(model, dataset, num_workers=4, model_dir=folder / "m")
            note = {10: lambda: (folder / "peak").write_text(str(memory("VmHWM")))}
            pause = keras.callbacks.LambdaCallback()
            trainer.optimize(with_events(MaxEpoch(2), note, folder), callbacks=[pause])
            return np.array([int((folder / "peak").read_text()), memory("VmHWM") - before])

        tiny, rows = peaks(100, "adagrad"), 4 << 20
        for optimizer, copies in [("adagrad", 2), ("adam", 3)]:
            whole = copies * rows * 32 * 4
            worker, driver = (peaks(rows, optimizer) - [tiny[0], 0]) / [whole / 4, whole]
            print(f"{optimizer}: a worker {worker:.2f}, the driver {driver:.2f}")
            assert worker < 1.5 and driver < 1.3
        """,
        tmp_path,
        timeout=850,
        TF_ENABLE_ONEDNN_OPTS="0",  # whose allocator keeps what Keras's initializer has freed
    )


def test_a_table_of_four_gigabytes_on_workers_of_three(tmp_path):
    allowance, rows = 3 << 30, 16 << 20
    limited = f'ulimit -d {allowance >> 10}; exec {sys.executable} "$@"'
    run_script(
        f"""
        import resource
        sc = init_nncontext({{"spark.master": "local[4]"}})
        ids = np.arange(64) * ({rows} // 64 - 1)
        (x,) = dataset_of(sc, [ids], 32).tensors
        table = tf.get_variable("table", [{rows}, 64], initializer=tf.ones_initializer())
        optimizer = TFOptimizer(tf.reduce_mean(tf.gather(table, x)), Adagrad(0.25), num_workers=4)

        def check_allowance():
            assert resource.getrlimit(resource.RLIMIT_DATA)[0] == {allowance}

        optimizer.optimize(with_events(MaxEpoch(1), {{1: check_allowance}}, HERE))
        read = lambda rows: optimizer.sess.run(tf.gather(table, rows))
        np.testing.assert_allclose(read(ids), 0.75, rtol=1e-5)
        np.testing.assert_array_equal(read(ids + 1), 1)
        """,
        tmp_path,
        timeout=850,
        PYSPARK_PYTHON=executable(tmp_path / "python", limited),
    )
