"""The advice on a container's memory. ``make test-hadoop`` has containers that YARN kills."""

import re

import pytest

from tests.harness import ROOT
from tfspark.spark import jobs
from tfspark.spark.memory import Need, shortage

GB = 1 << 30
TWO_SMALL_WORKERS = Need.of(2, 0, 0)


@pytest.mark.parametrize(
    ("conf", "ratio", "advice"),
    [
        ({}, None, "has 0.4 GB.*=3g"),
        ({"memory": "10g"}, None, "has 1.0 GB.*=3g"),
        ({"memory": "10g", "memoryOverheadFactor": "0.25"}, None, None),
        ({"memoryOverhead": "2560"}, None, None),
        ({"memoryOverhead": "1g", "pyspark.memory": "2g"}, None, None),
        ({"memoryOverhead": "2g"}, 2.1, "vmem-check-enabled.*=7g"),
        ({"memoryOverhead": "7G"}, 2.1, None),
    ],
)
def test_the_overhead_is_sparks(conf, ratio, advice):
    found = shortage({f"spark.executor.{key}": conf[key] for key in conf}, TWO_SMALL_WORKERS, ratio)
    assert re.search(advice, found) if advice else found is None


def test_the_manuals_example_is_what_the_check_computes():
    page = " ".join((ROOT / "docs" / "clusters.md").read_text().split())
    stated = re.search(r"under Adam \(0.8 GB\) need about (\S+) GB", page)[1]
    assert f"{Need.of(2, 0.4 * GB, 0.8 * GB).physical / GB:.0f}" == stated


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (
            "Container killed by YARN for exceeding physical memory limits. 1.5 GB of 1.4 GB "
            "physical memory used. Consider boosting spark.executor.memoryOverhead.",
            "YARN killed an executor for using too much physical memory (1.5 GB of 1.4 GB",
        ),
        ("exited with exit code 137.\n\t termination reason: OOMKilled", "Kubernetes killed an"),
    ],
)
def test_a_job_that_lost_its_executors_for_memory_is_not_one_to_retry(reason, words):
    error = jobs.explain("training", f"Job aborted: ExecutorLostFailure Reason: {reason}", "python")
    assert not isinstance(error, jobs.SparkFailure)
    assert words in str(error)
    assert "raise spark.executor.memoryOverhead" in str(error)
