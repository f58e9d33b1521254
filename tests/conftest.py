import gc
import importlib
import os
import sys
from unittest import mock

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The tests start many short-lived JVMs, whose optimising compiler would take one of two cores.
os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

import pytest
from hypothesis import settings

# Graphs are many long-lived objects, which the default threshold has Python scan again and again.
gc.set_threshold(10_000)

# The independent answers come from TensorFlow's own kernels, whatever the processor: oneDNN's can
# crash on a graph that is wrong on purpose. Workers and scripts keep their defaults.
with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS="0"):
    importlib.import_module("tensorflow")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if "sc" not in item.fixturenames and not item.get_closest_marker("starts_spark"):
        item.add_marker("plain")


def pytest_collection_finish():
    gc.freeze()  # no collection need look at the imported modules


@pytest.fixture
def without_spark(request, monkeypatch):
    """Arrays are trained on and scored through threads, unless the test also asks for ``sc``."""
    if "sc" not in request.fixturenames:
        from tests.without_spark import install

        install(monkeypatch)


@pytest.fixture(scope="session")
def sc():
    """One real Spark for the whole run, with three task slots. It serves Spark Connect too."""
    from tests.backends.servers import HAS_CONNECT, connect_settings, free_port
    from tests.harness import ROOT
    from tfspark import init_nncontext

    # The daemon's path, and a Connect server's Python, come from the JVM's environment.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with mock.patch.dict(os.environ, PYSPARK_PYTHON=sys.executable, PYTHONPATH=path):
        context = init_nncontext(
            {
                "spark.master": "local[3]",
                "spark.ui.enabled": "false",
                "spark.sql.shuffle.partitions": "3",
                "spark.python.daemon.module": "tests.spark.daemon",
                **(connect_settings(free_port()) if HAS_CONNECT else {}),
            }
        )
    yield context
    context.stop()


@pytest.fixture
def graph():
    """A new default graph, so that no test switches the whole process to graph mode."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as default:
        yield default
