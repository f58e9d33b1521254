"""Each faulty graph gives exactly the finding that is due, and each correct one gives none."""

import pytest
import tensorflow.compat.v1 as tf

from tests.lint.cases import CASES, CRASHES
from tests.lint.running import control_flow, run_at
from tfspark import check_shapes
from tfspark.graph.symbolic.stored import read_graph_def
from tfspark.lint.checker import check_unfed
from tfspark.lint.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # tf_keras's, on legacy cells

CONTROL_FLOW = {"Case", "If", "StatelessIf", "StatelessWhile", "While"}


def due(case):
    return [case.code] if case.code else []


def codes(findings):
    return [finding.code for finding in findings]


def marked(case):
    known = pytest.mark.xfail(
        case.missed, reason="a known miss", raises=AssertionError, strict=True
    )
    return pytest.param(case, id=case.name, marks=known)


@pytest.mark.parametrize("case", [marked(case) for case in CASES])
def test_case(graph, case):
    inputs = case.placeholders()
    with control_flow(2):
        loss = case.build(*inputs)

    findings = check_shapes(loss)
    assert codes(findings) == due(case), "\n".join(map(str, findings))
    assert all("cases" in finding.filename and finding.help for finding in findings)

    # The label itself is confirmed by running the graph.
    failed = [rows for rows, value in run_at(loss, inputs, (1, 2, 7, 300)).items() if value is None]
    assert bool(failed) == (case.kind == CRASHES)

    # As a stored graph, it has no tracebacks and no static shapes to go by.
    untrained = [*tf.global_variables(), *tf.local_variables()]
    frozen = {v.op.name for v in untrained} - {v.op.name for v in tf.trainable_variables()}
    stored = read_graph_def(graph.as_graph_def(), loss.name, "graph.pb", frozenset(frozen))
    assert len(check_unfed(stored, None, ())) == len(findings)

    if any(op.type in CONTROL_FLOW for op in graph.get_operations()):
        with tf.Graph().as_default(), control_flow(1):
            assert codes(check_shapes(case.build(*case.placeholders()))) == due(case)


@pytest.mark.parametrize("case", [c for c in CASES if not c.kind], ids=lambda case: case.name)
def test_a_built_in_batch_size_that_equals_other_sizes_raises_no_alarm(graph, case):
    rows = 7 if case.name == "function_with_an_unread_result" else 3 + len(case.name) % 2
    assert check_shapes(case.build(*case.placeholders(rows))) == []


@pytest.mark.parametrize(
    "name",
    [
        "column_minus_vector",
        "centring_without_keepdims",
        "class_softmax_over_batch",
        "dot_product_without_axis",
        "id_vector_for_dense_xent",
        "last_step_kept_as_an_axis",
        "reshape_instead_of_transpose",
    ],
)
def test_mistakes_are_found_with_a_built_in_batch_size(graph, name):
    (case,) = (case for case in CASES if case.name == name)
    # At these sizes two of the graphs that usually fail run instead, wrongly.
    rows = {"centring_without_keepdims": 7, "id_vector_for_dense_xent": 3}.get(name, 4)
    assert codes(check_shapes(case.build(*case.placeholders(rows)))) == [case.code]


def test_every_rule_that_a_graph_alone_can_show_has_a_case():
    assert RULES.keys() - {case.code for case in CASES} == {"build-error", "unfed-placeholder"}
