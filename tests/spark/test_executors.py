"""Programs with a Spark of their own: real executor JVMs, and a driver that dies."""

import shlex
import signal
import sys
import sysconfig

import numpy as np
import pytest

from tests.harness import (
    ROOT,
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    values,
)
from tests.spark.faults import eventually, has_ended
from tests.spark.scripts import executable, run_script
from tfspark import Adam, MaxEpoch

pytestmark = pytest.mark.starts_spark


def python_without_tfspark(folder, first_on_path=""):
    """It gets the libraries by PYTHONPATH, as under PEX, which skips an editable install."""
    path = f'$(echo "$PYTHONPATH" | tr : "\\n" | grep -vxF {shlex.quote(str(ROOT))} | paste -sd:)'
    libraries = shlex.quote(first_on_path + sysconfig.get_path("purelib"))
    return executable(
        folder / "python", f'PYTHONPATH="{path}":{libraries} exec {sys._base_executable} "$@"'
    )


def test_on_executor_jvms_that_lack_tfspark_and_have_gpus_and_one_is_killed(tmp_path):
    discovery = executable(tmp_path / "gpus", """echo '{"name": "gpu", "addresses": ["5", "6"]}'""")
    result = run_script(
        f"""
        from tests.spark.faults import executor_jvm

        sc = init_nncontext({{
            "spark.master": "local-cluster[2,1,1024]",
            "spark.worker.resource.gpu.amount": "2",
            "spark.worker.resource.gpu.discoveryScript": {discovery!r},
            "spark.executor.resource.gpu.amount": "1",
            "spark.task.resource.gpu.amount": "1",
        }})
        with pytest.raises(Exception, match="No module named 'tfspark'"):
            sc.range(1).map(lambda _: __import__("tfspark")).count()
        dataset = dataset_of(sc, classification(45), 16, [0, 44, 1])

        def note_gpus():
            (HERE / "gpus-seen").write_text(os.environ["CUDA_VISIBLE_DEVICES"])

        def kill_executor():
            executor_jvm().kill()
            hang()

        with pytest.raises(ClusterError, match="GPU [56], but TensorFlow cannot see it"):
            optimizer_of(classifier, dataset, num_workers=2).optimize()

        on_cpu = {{"num_workers": 2, "session_config": tf.ConfigProto(device_count={{"GPU": 0}})}}
        for name, events in [("calm", {{1: note_gpus}}), ("disturbed", {{5: kill_executor}})]:
            optimizer = optimizer_of(classifier, dataset, model_dir=name, **on_cpu)
            optimizer.optimize(with_events(MaxEpoch(3), events, HERE))
            np.savez(name, **values(optimizer.sess))
        with pytest.raises(ClusterError, match="can run only 2 tasks"):
            optimizer_of(classifier, dataset, num_workers=3).optimize()
        servers = our_processes()
        assert servers
        sc.stop()
        eventually(lambda: all(has_ended(server.pid) for server in servers))
        """,
        tmp_path,
        PYSPARK_PYTHON=python_without_tfspark(tmp_path),
    )
    calm, disturbed = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("calm", "disturbed"))
    assert_same(calm, in_one_process(classifier, classification(45), in_order(45, 16, 3)))
    assert_same(disturbed, calm, 0)
    assert "went away; relaunching from step 3" in result.stderr
    assert (tmp_path / "gpus-seen").read_text() in ("5", "6")


@pytest.mark.parametrize(
    "moment", ["mid-checkpoint", pytest.param("mid-epoch", marks=pytest.mark.cluster)]
)
def test_a_run_resumes_after_its_driver_is_killed(sc, tmp_path, moment):
    result = run_script(
        f"""
        from tfspark.train import checkpoint_format
        sc = init_nncontext({{"spark.master": "local[2]"}})
        driver, write = os.getpid(), checkpoint_format._write_bundle

        def write_or_die(prefix, values):
            if {moment == "mid-checkpoint"} and prefix.match("step-12/optimizer"):
                os.kill(driver, signal.SIGKILL)
            write(prefix, values)

        def note_or_kill():
            if {moment == "mid-epoch"}:
                eventually((HERE / "model/run-1/step-8/manifest.json").exists, 120)
                os.kill(driver, signal.SIGKILL)

        checkpoint_format._write_bundle = write_or_die
        dataset = dataset_of(sc, classification(50), 9, shuffle=True, seed=4)
        optimizer = optimizer_of(classifier, dataset, Adam(0.01), num_workers=2, model_dir="model")
        end = with_events(MaxEpoch(10**6), {{10: note_or_kill}}, HERE)
        optimizer.optimize(end, SeveralIteration(4))
        """,
        tmp_path,
        check=False,
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    eventually(lambda: has_ended(int((tmp_path / "event-10").read_text())))

    dataset = dataset_of(sc, classification(50), 9, shuffle=True)
    optimizer = optimizer_of(classifier, dataset, Adam(0.01), num_workers=2)
    optimizer.load_checkpoint(tmp_path / "model")
    assert [epoch["records"] for epoch in optimizer.optimize(MaxEpoch(3)).epochs] == [32, 50]
    seeded = dataset_of(sc, classification(50), 9, shuffle=True, seed=4)
    assert_same(values(optimizer.sess), on_spark(classifier, seeded, 2, 3, Adam(0.01)), 0)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        ("tensorflow", "raise ImportError('absent')", "cannot import TensorFlow"),
        ("tensorflow", "__version__ = '2.3.0'", "the driver has TensorFlow .* has 2.3.0"),
        ("mpi4py", "raise ImportError('absent')", "MPICH cannot be loaded"),
        ("psutil", "import absent", "has no module 'absent'"),
    ],
)
def test_what_the_executors_lack_is_named(tmp_path, module, source, message):
    (tmp_path / "fakes").mkdir()
    (tmp_path / "fakes" / f"{module}.py").write_text(source)
    run_script(
        f"""
        sc = init_nncontext({{"spark.master": "local[2]"}})
        with pytest.raises(ClusterError, match={message!r}) as error:
            optimizer_of(classifier, dataset_of(sc, classification(32), 16)).optimize()
        assert_short(error, lines=1)
        """,
        tmp_path,
        PYSPARK_PYTHON=python_without_tfspark(tmp_path, f"{tmp_path / 'fakes'}:"),
    )


def test_executors_that_never_register_and_a_context_that_is_stopped_in_mid_run(tmp_path):
    run_script(
        """
        import threading
        from tfspark import TFSparkWarning
        from tfspark.spark import backends, slots

        # No worker of this cluster has the two cores that an executor asks for.
        sc = init_nncontext({
            "spark.master": "local-cluster[1,1,1024]",
            "spark.executor.cores": "2",
            "spark.tfspark.slotTimeout": "1s",
        })
        with pytest.raises(ClusterError, match="no task slot.*spark.tfspark.slotTimeout") as error:
            optimizer_of(classifier, dataset_of(sc, classification(9), 4)).optimize()
        assert_short(error, lines=1)
        sc.stop()

        # One of the two executors of this cluster is busy.
        sc = init_nncontext({
            "spark.master": "local-cluster[2,1,1024]",
            "spark.executor.cores": "1",
        })
        with slots_held(sc, 1, HERE):
            sc.range(1).count()  # both executors have registered
            with pytest.warns(TFSparkWarning, match="only 1 of its 2 task slots free"):
                assert slots.count_slots(backends.of(sc), 8) == 1
        sc.stop()

        sc = init_nncontext({
            "spark.master": "local[1]",
            "spark.executor.cores": "1",
            "spark.tfspark.slotTimeout": "120s",
        })

        def stop():
            eventually((HERE / "event-2").exists, 120)
            sc.stop()

        stopper = threading.Thread(target=stop)
        stopper.start()
        optimizer = optimizer_of(classifier, dataset_of(sc, classification(9), 4))
        with pytest.raises(ClusterError, match="SparkContext has stopped; start another"):
            optimizer.optimize(with_events(MaxEpoch(3), {2: hang}, HERE))
        stopper.join()
        eventually(lambda: has_ended(int((HERE / "event-2").read_text())))
        """,
        tmp_path,
    )
