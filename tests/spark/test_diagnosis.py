"""The wording of failures that are hard to bring about for real."""

import signal
import socket
from types import SimpleNamespace

import pytest

from tfspark import ClusterError, TFSparkWarning, init_nncontext
from tfspark.distributed import network
from tfspark.distributed.links import link_hosts
from tfspark.distributed.messages import Failed, Listening, WorkerExited
from tfspark.distributed.rpc import CoordinatorAddress
from tfspark.settings import Settings
from tfspark.spark import worker_process
from tfspark.spark.executor_env import visible_gpus
from tfspark.worker.failures import failure_message
from tfspark.worker.fork_server import NUMBER
from tfspark.worker.main import WorkerContext
from tfspark.worker.output import OutputBuffer


@pytest.mark.parametrize(("kills_since", "for_memory"), [(0, False), (1, True)])
def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(
    monkeypatch, tmp_path, kills_since, for_memory
):
    counts = iter([7, 7 + kills_since])
    monkeypatch.setattr(worker_process, "_memory_kills", lambda: next(counts))
    monkeypatch.setattr(worker_process, "_start_fork_server", lambda log: None)
    worker = worker_process.WorkerProcess(WorkerContext(0, "host", tmp_path), OutputBuffer(0))
    worker._server, server = socket.socketpair()
    with server:
        server.sendall(NUMBER.pack(-signal.SIGKILL))
        message = worker.wait(60)
    assert type(message) is (Failed if for_memory else WorkerExited)
    assert ("too much memory" in message.text) is for_memory
    worker.close()


def test_a_failed_allocation_names_the_remedy():
    failed = failure_message(MemoryError("Unable to allocate 9 GiB"), "worker 1", "step 3")
    assert type(failed.error()) is ClusterError
    assert "9 GiB" in failed.text
    assert "spark.executor.memoryOverhead" in failed.text


@pytest.mark.parametrize(
    ("given", "confined", "visible"),
    [
        (None, "0,1", ""),
        (["1"], None, "1"),
        (["1"], "4,7", "7"),
        (["7"], "4,7", "7"),
        (["GPU-a"], "4", "GPU-a"),
    ],
)
def test_visible_gpus(given, confined, visible):
    resources = {"gpu": SimpleNamespace(addresses=given)} if given else {}
    assert (
        visible_gpus(resources, {"CUDA_VISIBLE_DEVICES": confined} if confined else {}) == visible
    )


def test_an_unreachable_peer_names_both_ends():
    here = network.Endpoint("lo", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", 0))
        with pytest.raises(
            ClusterError, match=r"worker 1 at 127.0.0.1 \(lo\) cannot reach worker 0 at 127.0.0.2"
        ):
            leaders = [Listening(0, *deaf.getsockname()), Listening(1, "127.0.0.1", 0)]
            launch = CoordinatorAddress("127.0.0.1", 0, b"secret", 60)
            link_hosts(1, here, network.listen("127.0.0.1", None), leaders, launch)


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
def test_a_live_context_is_reused_and_the_settings_that_it_lacks_are_named(sc):
    assert init_nncontext("another name") is sc
    assert init_nncontext({"spark.master": sc.master, "spark.ui.enabled": False}) is sc
    with pytest.warns(TFSparkWarning, match="running, so spark.task.cpus cannot be set") as caught:
        assert init_nncontext({"spark.master": sc.master, "spark.task.cpus": "2"}) is sc
    assert caught[0].filename == __file__


def test_a_misspelt_setting_gets_a_warning():
    with pytest.warns(TFSparkWarning, match="did you mean spark.tfspark.stallTimeout"):
        Settings.of([("spark.tfspark.stalltimeout", "1h")])


@pytest.mark.parametrize(
    "pair",
    [
        ("spark.tfspark.slotTimeout", "soon"),
        ("spark.tfspark.portRange", "9-1"),
        ("spark.tfspark.stallTimeout", "0"),
        ("spark.tfspark.outputLinesPerMinute", "-1"),
    ],
)
def test_a_bad_setting_is_named(pair):
    with pytest.raises(ValueError, match=f"{pair[0]} must be"):
        Settings.of([pair])
