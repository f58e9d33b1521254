"""Clusters on a switch, whose driver has a host of its own."""

import json
import sys
import textwrap

import numpy as np
import pytest

from tests.backends.servers import HAS_CONNECT, connect_settings
from tests.harness import (
    assert_same,
    classification,
    fresh_environment,
    in_one_process,
    in_order,
)
from tests.spark.hosts import Switch
from tests.spark.scripts import run_script
from tests.spark.test_hosts import MARKER, marked
from tests.spark.traffic import BATCH, STEPS, busiest, model_of
from tests.spark.two_hosts import NEEDS, is_possible

pytestmark = [pytest.mark.cluster, pytest.mark.starts_spark, pytest.mark.timeout(1200)]


def run_on(cores, script, folder, conf=(), for_daemons=()):
    if not is_possible():
        pytest.skip(NEEDS)
    switch = Switch(cores)
    start = (
        f"from tests.spark.hosts import *\nswitch = {switch}\n"
        f"sc = init_nncontext({switch.conf | dict(conf) | dict(for_daemons)})\n"
    )
    with switch.cluster(folder, fresh_environment(PYSPARK_PYTHON=sys.executable), for_daemons):
        return run_script(
            start + textwrap.dedent(script),
            folder,
            prefix=["ip", "netns", "exec", switch.hosts[0]],
            timeout=1100,
            SPARK_LOCAL_IP=switch.addresses[0],
            PYSPARK_PYTHON=sys.executable,
        )


def test_eight_hosts_their_traffic_and_the_loss_of_one(tmp_path):
    result = run_on(
        [2, 2, 1, 1, 1, 1, 1, 1],
        """
        import json
        from tests.spark.traffic import BATCH, STEPS, count, model_of

        eventually(lambda: sc.defaultParallelism == 10, 600)
        dataset = dataset_of(sc, classification(STEPS * BATCH)[:1], BATCH)
        for workers in (10, 8, 2):
            counts, trained = count(switch, dataset, 1_000_000, workers)
            Path(f"{workers}.json").write_text(json.dumps(counts))
            np.savez(str(workers), **trained)

        def lose_a_host():
            for pid in ip(f"netns pids {switch.hosts[2]}").split():
                if int(pid) != os.getpid():
                    os.kill(int(pid), signal.SIGKILL)

        optimizer = optimizer_of(model_of(1_000_000), dataset, num_workers=None)
        optimizer.optimize(with_events(MaxEpoch(1), {9: lose_a_host}, HERE))
        np.savez("lost", **values(optimizer.sess))
        """,
        tmp_path,
        {
            "spark.locality.wait": "1h",
            "spark.tfspark.slotTimeout": "600s",
            "spark.shuffle.io.maxRetries": "0",
        },
    )
    records = classification(STEPS * BATCH)[:1]
    expected = in_one_process(model_of(1_000_000), records, in_order(STEPS * BATCH, BATCH, 1))
    for name in (2, 8, 10, "lost"):
        assert_same(dict(np.load(tmp_path / f"{name}.npz")), expected)
    before, _, after = result.stderr.partition("relaunching from step")
    assert before.count("training on 10 workers") == 2
    assert "training on 8 workers" in after

    two, eight, ten = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (2, 8, 10))
    size = two["weight_bytes"]
    for counts, hosts in [(two, 2), (eight, 8), (ten, 8)]:
        assert sum(received > size / 2 for _, received in counts["step"][1:]) == hosts
        assert counts["step"][0][0] < size / 100  # the driver has no part in a step
    assert busiest(eight) <= 1.8 * busiest(two)
    assert busiest(ten) <= 1.9 * busiest(two)
    for counts in (two, eight):  # in the first launch, Spark also sent tfspark to each executor
        assert size < counts["launch"][0][0] < 1.5 * size


def test_an_encrypted_run_shows_nothing_on_a_link_in_a_file_or_at_a_port(tmp_path):
    secure = {
        "spark.authenticate": "true",
        "spark.authenticate.secret": "only-for-this-test",
        "spark.network.crypto.enabled": "true",
    }
    run_on(
        [1, 1],
        """
        import contextlib, itertools, socket, threading
        from tests.spark.test_many_hosts import MARKER, marked, marked_records

        pattern, answers, is_over = MARKER.tobytes() * 4, [], threading.Event()

        def call_without_the_secret():
            while not is_over.wait(0.02):
                for target in itertools.product(switch.addresses, (41000, 41001)):
                    with contextlib.suppress(OSError), socket.create_connection(target, 5) as call:
                        call.sendall(bytes(200))
                        answers.append(b"")
                        while answer := call.recv(1 << 16):
                            answers[-1] += answer

        def look():
            held = [each for each in Path("/proc/self/fd").iterdir() if each.is_file()]
            files = [each for each in (*held, *HERE.glob("*/**/*")) if each.is_file()]
            assert any("shuffle_" in each.name for each in files)
            assert not [each for each in files if pattern in each.read_bytes()]
            assert not [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]

        threading.Thread(target=call_without_the_secret, daemon=True).start()
        with capture(switch.name) as packets:
            dataset = dataset_of(sc, marked_records(), 8)
            optimizer = optimizer_of(marked, dataset, num_workers=2, max_retries=0)
            optimizer.optimize(with_events(MaxEpoch(1), {2: look}, HERE))
        is_over.set()
        assert (HERE / "event-2").exists() and sum(map(len, packets)) > 100_000
        assert not any(pattern in packet for packet in packets)
        assert answers and max(map(len, answers)) <= 32  # the challenge, which is random
        np.savez("trained", **values(optimizer.sess))
        """,
        tmp_path,
        {
            "spark.io.encryption.enabled": "true",
            "spark.tfspark.portRange": "41000-41001",
            "spark.local.dir": str(tmp_path / "driver"),
            # Compression would hide the marker too.
            **{f"spark.{kind}.compress": "false" for kind in ("shuffle", "broadcast", "rdd")},
        },
        secure,
    )
    expected = in_one_process(marked, marked_records(), in_order(20, 8, 1))
    assert_same(dict(np.load(tmp_path / "trained.npz")), expected)


def marked_records():
    features, labels = classification(20)
    features[::2] = MARKER
    return features, labels


@pytest.mark.skipif(not HAS_CONNECT, reason="Spark Connect needs Spark 4.1")
def test_a_connect_client_on_the_servers_host_under_a_long_wait_for_locality(tmp_path):
    result = run_on(
        [1, 1],
        """
        from pyspark.sql.connect.session import SparkSession
        from tests.backends.programs import TABLE, assert_same_weights, fitted, new_model

        eventually(lambda: len(sc._jsc.sc().statusTracker().getExecutorInfos()) == 3, 300)
        os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
        for relays in (False, True):
            spark = SparkSession.builder.remote("sc://127.0.0.1:15002").create()
            spark.conf.set("spark.tfspark.relay", str(relays))
            frame, model = spark.createDataFrame(TABLE).coalesce(1), new_model()
            columns = ["a", "b"], "label"
            dataset = TFDataset.from_dataframe(frame, *columns, batch_size=16, shuffle=False)
            TFOptimizer.from_keras(model, dataset, max_retries=0).optimize()
            assert_same_weights(model.get_weights(), fitted(1)[0].get_weights())
            spark.stop()
        """,
        tmp_path,
        {"spark.locality.wait": "1h", "spark.default.parallelism": "50", **connect_settings(15002)},
    )
    direct, relayed = result.stderr.split("one task slot relays")
    assert "training on 2 workers" in direct
    assert "training on 1 worker " in relayed
