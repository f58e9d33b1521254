"""Spark never ends a job that is submitted while its context stops."""

import threading

import pytest

from tests.without_spark import LazyPartitions
from tfspark import ClusterError
from tfspark.spark import backends, background

pytestmark = pytest.mark.usefixtures("without_spark")


def test_a_lost_job_holds_up_neither_its_caller_nor_the_next_context(monkeypatch):
    release = threading.Event()
    partitions = LazyPartitions(1, lambda _: [release.wait(60)])
    monkeypatch.setattr(background, "_GRACE_SECONDS", 0.01)
    background.start(partitions, "reading ahead")
    monkeypatch.setattr(backends.of(partitions), "is_stopped", lambda: True)
    background.wait_while_running()
    with pytest.raises(ClusterError, match="has stopped"):
        background.collect(partitions, "reading ahead")
    release.set()
