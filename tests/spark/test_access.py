"""The control channel admits only the launch's own processes, and one host needs only loopback."""

import contextlib
import dataclasses
import json
import os
import pickle
import queue
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest

from tests.harness import (
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    optimizer_of,
    values,
)
from tests.spark.faults import with_events
from tests.spark.scripts import run_script
from tfspark import ClusterError, MaxEpoch
from tfspark.distributed import tls
from tfspark.distributed.control_server import ControlServer
from tfspark.distributed.messages import Disconnected, Heartbeat, Histograms, TaskStarted
from tfspark.distributed.rpc import Channel, Role, connect
from tfspark.spark.executor import TaskConnection

ARRAYS = classification(32)


@pytest.fixture
def server(request):
    opened = ControlServer("127.0.0.1", "127.0.0.1", None, 1, 30, getattr(request, "param", False))
    yield opened
    opened.close()


@pytest.mark.parametrize("server", [False, True], ids=["plain", "encrypted"], indirect=True)
def test_arrays_cross_the_channel_whole(server):
    arrays = {
        "large": np.arange(3_000_000),
        "scalar": np.array(1.5, ml_dtypes.bfloat16),
        "strided": np.eye(3, dtype=bool)[:, 1],
        "empty": np.zeros((0, 2), np.float16),
        "strings": np.array([[b"a\0", b""]], object),
    }
    channel = Channel(connect(server.coordinator, Role.WORKER, 0), server.coordinator.tls(False))
    channel.send(Histograms(7, arrays))
    received = server.events.get(timeout=30).message
    channel.close()
    assert (type(received), received.step) == (Histograms, 7)
    for name, array in arrays.items():
        np.testing.assert_array_equal(received.by_variable[name], array, strict=True)


def test_a_second_copy_of_a_task_waits_and_does_not_disturb_the_first(server):
    first = TaskConnection(server.coordinator, 0)
    assert first.wait_for_admission()
    assert [type(server.events.get(timeout=30).message) for _ in "12"] == [TaskStarted, Heartbeat]
    with ThreadPoolExecutor() as pool:
        admission = pool.submit(TaskConnection(server.coordinator, 0).wait_for_admission)
        killed = TaskConnection(server.coordinator, 0)
        killed.close()
        with pytest.raises(queue.Empty):
            server.events.get(timeout=0.3)
        assert not admission.done()
        assert not first.closed.is_set()
        server.hang_up()
        assert not admission.result(30)
    assert first.closed.wait(30)


def test_the_wrong_secret_is_turned_away(server):
    with pytest.raises(ConnectionError):
        connect(dataclasses.replace(server.coordinator, secret=b"wrong"), Role.WORKER, 0)
    assert server.events.empty()
    assert repr(server.coordinator.secret) not in repr(server.coordinator)


@pytest.mark.parametrize(
    "frame", [struct.pack("!Q", 2**60), struct.pack("!Q", 4) + pickle.dumps(1)[:4]]
)
def test_a_malformed_frame_ends_only_its_connection(server, frame):
    with connect(server.coordinator, Role.WORKER, 0) as connection:
        connection.sendall(frame)
        assert isinstance(server.events.get(timeout=30).message, Disconnected)
    connect(server.coordinator, Role.WORKER, 0).close()


def test_other_clients_neither_stop_nor_stall_a_run_that_listens_on_loopback_only(
    sc, setting, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        setting("spark.tfspark.portRange", f"{first}-{first + 20}")
        driver, report = os.getpid(), tmp_path / "listening.json"
        others = {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

        def look_and_meddle():
            listening = [
                tuple(connection.laddr)
                for process in (psutil.Process(driver), psutil.Process())
                for connection in process.net_connections()
                if connection.status == "LISTEN" and connection.laddr not in others
            ]
            report.write_text(json.dumps(listening))
            for junk in (b"", b"GET / HTTP/1.0\r\n\r\n" * 9, struct.pack("!Q", 2**60) * 20):
                stranger = socket.create_connection(("127.0.0.1", listening[0][1]))
                stranger.sendall(junk)
                stranger.detach()  # stays open until the worker ends

        optimizer = optimizer_of(classifier, dataset_of(sc, ARRAYS, 16), max_retries=0)
        optimizer.optimize(with_events(MaxEpoch(2), {1: look_and_meddle}, tmp_path))
    ((address, port),) = json.loads(report.read_text())
    assert address == "127.0.0.1"
    assert first < port <= first + 20
    assert_same(values(optimizer.sess), in_one_process(classifier, ARRAYS, in_order(32, 16)))


def test_an_unknown_interface_is_named(sc, setting):
    setting("spark.tfspark.interface", "nosuch0")
    with pytest.raises(ClusterError, match=r"interface is 'nosuch0', but .* has only .*lo"):
        optimizer_of(classifier, dataset_of(sc, ARRAYS, 16)).optimize()


def test_an_encrypted_channel_takes_no_other_certificate():
    with contextlib.closing(ControlServer("127.0.0.1", "127.0.0.1", None, 1, 30, True)) as server:
        launch = server.coordinator
        other = dataclasses.replace(launch, certificate=tls.new_certificate(launch.secret))
        channel = Channel(connect(launch, Role.WORKER, 0), other.tls(is_server=False))
        with pytest.raises(ssl.SSLCertVerificationError):
            channel.send(Heartbeat())
        channel.close()
        assert isinstance(server.events.get(timeout=30).message, Disconnected)


@pytest.mark.starts_spark
def test_a_local_spark_is_on_loopback_and_leaves_no_record_readable(tmp_path):
    run_script(
        """
        from pyspark.sql import SparkSession

        os.umask(0o022)
        del os.environ["SPARK_LOCAL_IP"]
        sc = init_nncontext({"spark.io.encryption.enabled": "true", "spark.local.dir": "scratch"})
        processes = psutil.Process().children(recursive=True)
        ports = [c for each in processes for c in each.net_connections() if c.status == "LISTEN"]
        assert int(sc.uiWebUrl.rpartition(":")[2]) in [each.laddr.port for each in ports]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in ports} <= {"127.0.0.1", "::1"}
        assert not [each for each in HERE.glob("scratch/*") if each.stat().st_mode & 0o077]

        def look():
            held = [each for each in Path("/proc/self/fd").iterdir() if each.is_file()]
            files = [each for each in (*held, *HERE.glob("scratch/**/*")) if each.is_file()]
            found = [str(each) for each in files if b"MARKER" in each.read_bytes()]
            (HERE / "seen").write_text(repr(found))

        def model(text, y):
            length = tf.cast(tf.strings.length(text), tf.float32)
            return tf.reduce_mean(tf.square(weight("w", 1) * length / 9 - y))

        columns = "concat('MARKER', id) AS text", "float(id) AS y"
        frame = SparkSession(sc).range(20).selectExpr(*columns)
        dataset = TFDataset.from_dataframe(frame, "text", "y", batch_size=8, shuffle=False)
        optimizer = optimizer_of(model, dataset, num_workers=1)
        optimizer.optimize(with_events(MaxEpoch(1), {1: look}, HERE))
        arrays = np.array([f"MARKER{n}" for n in range(20)], object), np.arange(20, dtype="float32")
        assert_same(values(optimizer.sess), in_one_process(model, arrays, in_order(20, 8, 1)))
        assert (HERE / "seen").read_text() == "[]"

        large = np.arange(100_000, dtype=np.float32).reshape(-1, 4)  # which is sent as a broadcast
        with tf.Graph().as_default(), tf.Session() as session:
            x, w = tf.placeholder(tf.float32, [None, 1]), tf.Variable(large.reshape(1, -1))
            session.run(w.initializer)
            (scores,) = TFPredictor(session, [x @ w], [x]).predict(np.ones((1, 1))).collect()
        assert np.array_equal(np.ravel(scores), large.ravel())
        """,
        tmp_path,
    )
