"""The README's Keras program, in a Spark Connect client that has neither Java nor Py4J."""

import base64
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.backends.servers import HAS_CONNECT, PORT, forward, free_port
from tests.harness import ROOT, fresh_environment, python_command, run, spark_submit
from tests.spark.faults import eventually

pytestmark = pytest.mark.skipif(not HAS_CONNECT, reason="Spark Connect needs Spark 4.1")

README = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
# The weights end the same in any order of records, so the test also compares each epoch's loss.
SEEDED = README.replace("=50)", "=50, seed=0)").replace("\nTFOptimizer", "\nhistory = TFOptimizer")
PROGRAM = f"""
import keras, numpy as np
keras.utils.set_random_seed(0)
{SEEDED}
scores = TFPredictor.from_keras(model).predict(df, ["a", "b"]).toPandas().prediction
found = dict(kernel=model.get_weights()[0], bias=model.get_weights()[1], scores=np.stack(scores))
found["losses"] = history.history["loss"]
"""
CLIENT = f"""
import secrets, socket, sys
sys.modules["pyspark.core"] = sys.modules["py4j"] = None  # what pyspark-client lacks
from tests.backends.servers import forward

{{tunnel}}
made, token_bytes = [], secrets.token_bytes
secrets.token_bytes = lambda size: made.append(token_bytes(size)) or made[-1]
{PROGRAM}
np.savez("found", **found)
np.save("secrets", np.uint8([list(each) for each in made if len(each) == 32]))
"""
# As under `ssh -L`, the client's only way out is a forwarded port.
ISOLATED = ["unshare", "--net", "sh", "-c", f'{shutil.which("ip")} link set lo up && exec "$@"', ""]
TUNNEL = "forward(socket.create_server(('127.0.0.1', {port})), socket.AF_UNIX, 'tunnel')"


@pytest.fixture(scope="module")
def classic(sc):
    names = {}
    exec(PROGRAM, names)
    return names["found"]


def assert_client_agrees(expected, port, folder, is_isolated):
    if is_isolated and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    script = CLIENT.replace("{tunnel}", TUNNEL.format(port=port) * is_isolated)
    without_java = [shutil.which("env"), "-u", "JAVA_HOME", f"PATH={folder}"]
    command = [*ISOLATED * is_isolated, *without_java, *python_command(script, folder)]
    with socket.create_server(str(folder / "tunnel"), family=socket.AF_UNIX) as tunnel:
        forward(tunnel, socket.AF_INET, ("127.0.0.1", port))
        result = run(command, folder, SPARK_REMOTE=f"sc://127.0.0.1:{port}")
    assert ("one task slot relays" in result.stderr) == is_isolated
    for name, found in np.load(folder / "found.npz").items():
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-5)
    return result.stdout + result.stderr


def test_a_client_that_accepts_no_connections(sc, classic, tmp_path):
    assert_client_agrees(classic, int(sc.getConf().get(PORT)), tmp_path, is_isolated=True)


def test_the_quick_start_runs_under_spark_connect(sc, tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/quickstart.md").read_text(), re.S)[1]
    remote = f"sc://127.0.0.1:{sc.getConf().get(PORT)}"
    output = run(python_command(program, tmp_path), tmp_path, SPARK_REMOTE=remote).stdout
    assert "True" in output.splitlines()
    assert "prediction" in output


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server of its own with three executors, and the folder of its logs."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    settings = {
        PORT: port,
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.default.parallelism": 3,
        "spark.ui.enabled": False,
        "spark.eventLog.enabled": True,
        "spark.eventLog.compress": False,
        "spark.eventLog.dir": folder,
    }
    command = [
        *spark_submit("local-cluster[3,1,1024]"),
        *(f"--conf={key}={value}" for key, value in settings.items()),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"),
    ]
    environment = fresh_environment(PYSPARK_PYTHON=sys.executable, PYTHONPATH="")
    with open(folder / "log", "w") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        eventually(lambda: "Spark Connect server started" in (folder / "log").read_text(), 120)
        yield port, folder
    finally:
        process.terminate()
        process.wait(60)


@pytest.mark.cluster
@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_server_of_its_own_logs_no_secret(classic, server, tmp_path, is_isolated):
    port, folder = server
    output = assert_client_agrees(classic, port, tmp_path, is_isolated)
    logs = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert b"MapInArrow" in logs  # the event log has the query plans that Spark's UI shows
    secrets = [bytes(row) for row in np.load(tmp_path / "secrets.npy")]
    assert secrets
    for secret in secrets:
        shifted = [base64.b64encode(secret[start:])[:32] for start in range(3)]
        as_protobuf = "".join(f"\\{byte:03o}" if byte > 126 else "?" for byte in secret)
        escapes = [each.encode() for each in as_protobuf.split("?") if len(each) >= 20]
        forms = [secret, secret.hex().encode(), repr(secret)[2:-1].encode(), *shifted, *escapes]
        forms += [form.replace(b"\\", b"\\\\") for form in forms]
        assert not any(form in logs or form in output.encode() for form in forms)
