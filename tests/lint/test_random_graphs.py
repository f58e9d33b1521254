"""The checker predicts a shape failure exactly when running the graph fails."""

import pytest
import tensorflow.compat.v1 as tf

from tests.lint.random_graphs import random_graph
from tests.lint.running import control_flow, run_at
from tfspark import lint
from tfspark.graph.symbolic.feeds import given_feeds
from tfspark.graph.symbolic.live import read_live
from tfspark.lint.checker import check

SIZES = (1, 2, 3, 4)


@pytest.mark.parametrize("version", [1, 2])
def test_predicted_failures_are_the_real_ones(version):
    outcomes = []
    for seed in range(version, 120, 2):
        with tf.Graph().as_default(), control_flow(version):
            inputs, result = random_graph(seed)
            ran = {n: value is not None for n, value in run_at(result, inputs, SIZES).items()}
            predicted = {n: lint.runs_at(result, n, inputs=inputs, constants={}) for n in SIZES}
            assert predicted == ran, f"seed {seed}"
            if not all(ran.values()):
                graph = read_live([result])
                findings = check(graph, given_feeds(graph, inputs, {}), SIZES, ())
                assert any(finding.severity == "error" for finding in findings), f"seed {seed}"
        outcomes.append(set(ran.values()))
    # The seeds give graphs that always run, that never do, and that do at some sizes.
    assert all(outcomes.count(kind) >= 5 for kind in ({True}, {False}, {True, False}))
