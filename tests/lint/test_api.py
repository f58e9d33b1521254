"""check_shapes, preflight and runs_at: what they promise besides the rules."""

import gc
import inspect
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tensorflow.compat.v1 as tf

from tests.lint.cases.blocks import dense, mse, xent
from tests.lint.running import control_flow
from tfspark import Finding, ShapeError, TFSparkWarning, check_shapes, lint
from tfspark.graph.symbolic.live import registered_function
from tfspark.lint.rules import RULES

pytestmark = pytest.mark.usefixtures("graph")


def inputs(rows=None):
    return tf.placeholder(tf.float32, [rows, 2, 2], "x"), tf.placeholder(tf.int32, [rows, 1], "y")


def classifier(x, y, rows=-1, squeeze_axis=1):
    return xent(tf.squeeze(y, squeeze_axis), dense(tf.reshape(x, [rows, 4]), 3))


def preflight(loss, fed, batch_sizes, constants=None, ignore=()):
    """The codes of what it raises, and of what it warns about."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            lint.preflight(
                loss, inputs=fed, constants=constants or {}, batch_sizes=batch_sizes, ignore=ignore
            )
        except ShapeError as error:
            errors = [finding.code for finding in error.findings]
    texts = [str(w.message) for w in caught if w.category is TFSparkWarning]
    return errors, [text.partition("[")[2].partition("]")[0] for text in texts]


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold()
    assert check_shapes(classifier(*inputs())) == []
    with pytest.raises(TypeError):
        check_shapes("loss")
    assert gc.get_threshold() == before


def test_labels_with_a_fixed_size_beside_open_features_fix_the_batch_size():
    x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [8])
    assert [finding.code for finding in check_shapes(xent(y, dense(x, 3)))] == ["fixed-batch-size"]


def test_a_finding_names_the_users_line_and_both_shapes():
    x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None], "y")
    line = inspect.currentframe().f_lineno + 1
    error = tf.matmul(x, tf.get_variable("w", [4, 1])) - y
    (finding,) = check_shapes(tf.reduce_mean(tf.square(error)))
    assert (finding.filename, finding.line, finding.severity) == (__file__, line, "error")
    assert finding.details[0].startswith("left:  [N, 1]  made at ")
    assert finding.details[1] == "right: [N]     input 'y'"


def test_a_finding_made_by_hand_prints():
    finding = Finding("py-func", "error", "message", "train.py", 3, "advice")
    assert str(finding) == "error[py-func]: message\n  --> train.py:3\n  help: advice"


def test_batch_sizes_say_which_sizes_must_work():
    loss = classifier(*inputs(), rows=8)
    assert check_shapes(loss, batch_sizes=[8]) == []
    for sizes in (None, [8, 5], [16]):
        (finding,) = check_shapes(loss, batch_sizes=sizes)
        assert (finding.code, finding.severity) == ("fixed-batch-size", "error")


def test_a_fixed_size_that_is_right_does_not_hide_a_later_mistake():
    x, y = inputs()
    logits = dense(tf.reshape(x, [8, 1, 4]), 3)
    (finding,) = check_shapes(xent(tf.squeeze(y), logits), batch_sizes=[8])
    assert finding.code == "logits-labels-rank"
    assert finding.details[0].startswith("logits: [N, 1, 3]")


def test_two_causes_give_two_findings_with_the_error_first():
    x, y = inputs()
    logits = tf.nn.softmax(dense(x[:, 0], 3))
    second = mse(x[:, 1, 1], dense(x[:, 1], 1, "second"))
    findings = check_shapes(xent(y[:, 0], logits) + second)
    assert [(finding.code, finding.severity) for finding in findings] == [
        ("cross-record-broadcast", "error"),
        ("squashed-logits", "warning"),
    ]


def test_one_cause_that_fails_two_heads_gives_one_finding():
    x, y = inputs()
    flat = tf.reshape(x, [-1, 1])
    first = xent(y[:, 0], dense(flat, 3))
    second = mse(tf.cast(y, tf.float32), dense(flat, 1, "second"))
    assert [finding.code for finding in check_shapes(first + second)] == ["flatten-size"]


@pytest.mark.parametrize(
    ("rows", "batch_sizes", "expected"),
    [
        (-1, [8], ([], [])),
        (8, [8], ([], ["fixed-batch-size"])),  # a short batch is filled
        (8, [4], (["fixed-batch-size"], [])),
        (8, [7, 8], (["fixed-batch-size"], [])),
        (8, [1], (["fixed-batch-size"], [])),
    ],
)
def test_preflight_refuses_only_what_fails_on_a_full_batch(rows, batch_sizes, expected):
    fed = inputs()
    assert preflight(classifier(*fed, rows), fed, batch_sizes) == expected


@pytest.mark.parametrize("batch_sizes", [[8], [1], [1, 2]])
def test_preflight_only_warns_of_a_graph_that_needs_two_rows(batch_sizes):
    fed = inputs()
    loss = classifier(*fed, squeeze_axis=None)
    assert preflight(loss, fed, batch_sizes) == ([], ["bare-squeeze"])


def test_a_warning_does_not_hide_an_error_in_the_same_loss():
    tokens, keep = tf.placeholder(tf.int32, [None, None]), tf.placeholder(tf.int32, [None, 1])
    labels = tokens * tf.squeeze(keep)[:, None]
    loss = xent(labels, dense(tf.one_hot(tokens[:, :-1], 3), 3))
    assert preflight(loss, [tokens, keep], [8]) == (["length-mismatch"], ["bare-squeeze"])


def test_preflight_expects_no_short_batch_where_the_inputs_fix_the_size():
    fed = inputs(8)
    assert preflight(classifier(*fed, rows=8), fed, [8]) == ([], [])


def test_preflight_wants_every_placeholder_fed():
    x, y = inputs()
    unused = tf.placeholder(tf.string, [None])
    rate, scale = tf.placeholder(tf.float32, [], "rate"), tf.placeholder_with_default(1.0, [])
    loss = classifier(tf.nn.dropout(x * scale, rate=rate), y)
    assert preflight(loss, [x, y, unused], [8]) == (["unfed-placeholder"], [])
    assert preflight(loss, [x, y, unused], [8], {rate: 0.5}) == ([], [])
    assert check_shapes(loss) == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_constant_chooses_the_branch_that_is_judged(version):
    x, y = inputs()
    training = tf.placeholder_with_default(False, [])
    logits, labels = dense(x[:, 0], 3), y[:, 0]
    with control_flow(version):
        loss = tf.cond(
            training, lambda: xent(tf.tile(labels, [2]), logits), lambda: xent(labels, logits)
        )
    assert preflight(loss, [x, y], [8]) == ([], [])
    assert preflight(loss, [x, y], [8], {training: True}) == (["logits-labels-rows"], [])


@pytest.mark.parametrize("version", [1, 2])
def test_a_branch_that_data_chooses_is_an_error_only_if_both_fail(version):
    x, y = inputs()
    logits, labels = dense(x[:, 0], 3), y[:, 0]

    def severities(times):
        with control_flow(version):
            loss = tf.cond(
                x[0, 0, 0] > 0,
                lambda: tf.reduce_sum(logits[:, 0] * tf.tile(x[:, 0, 0], [3])),
                lambda: xent(tf.tile(labels, [times]), logits),
            )
        found = lint.api.training_findings(loss, inputs=[x, y], constants={}, batch_sizes=[8])
        return {finding.severity for finding in found}

    assert severities(1) == {"warning"}
    assert severities(2) == {"error"}


def test_a_defect_in_the_checker_does_not_stop_training(monkeypatch):
    fed = inputs()
    loss = classifier(*fed)
    monkeypatch.setattr(RULES["py-func"], "check", lambda view: 1 / 0)
    with pytest.warns(TFSparkWarning, match="not checked.*ZeroDivisionError"):
        lint.preflight(loss, inputs=fed, constants={}, batch_sizes=[8])
    with pytest.raises(ZeroDivisionError):
        check_shapes(loss)


def test_ignoring_by_code():
    fed = inputs()
    loss = classifier(*fed, rows=8)
    assert check_shapes(loss, ignore=["fixed-batch-size"]) == []
    assert check_shapes(loss, ignore="fixed-batch-size") == []
    assert len(check_shapes(loss, ignore=["py-func"])) == 1
    assert preflight(loss, fed, [4], ignore=["fixed-batch-size"]) == ([], [])
    with pytest.raises(ValueError, match=r"unknown finding code 'fixed'.*fixed-batch-size"):
        preflight(loss, fed, [4], ignore=["fixed"])


def test_ignoring_by_comment():
    x, y = inputs()
    w = tf.get_variable("w", [4, 3])
    silenced = tf.reshape(
        x,
        [8, 4],  # shape-lint: ignore[py-func, fixed-batch-size]
    )
    other_code = tf.reshape(x, [8, 4])  # shape-lint: ignore[py-func]
    assert check_shapes(xent(y[:, 0], tf.matmul(silenced, w))) == []
    assert len(check_shapes(xent(y[:, 0], tf.matmul(other_code, w)))) == 1


def test_runs_at():
    x, y = fed = inputs()
    loss = classifier(x, y, squeeze_axis=None)
    update = tf.get_variable("seen", [3, 2, 2]).assign_add(x, read_value=False)

    def sizes(*fetches):
        return [n for n in range(1, 5) if lint.runs_at(fetches, n, inputs=fed, constants={})]

    assert sizes() == [1, 2, 3, 4]
    assert sizes(loss) == [2, 3, 4]
    assert sizes(loss, tf.group(update)) == [3]
    assert sizes(tf.boolean_mask(x, y[:, 0] > 0) + tf.ones([3, 2, 2])) == [1, 2, 3, 4]


def test_no_session_opens_no_weight_is_allocated_and_the_graph_stays(graph, monkeypatch):
    x, y = inputs()
    table = tf.get_variable("table", [2**31, 4], initializer=tf.random_uniform_initializer())
    loss = classifier(x * tf.reshape(tf.gather(table, y), [-1, 2, 2]), y, squeeze_axis=None)
    before, memory = graph.as_graph_def(), psutil.Process().memory_info().rss
    graph.finalize()

    def refuse(*args, **kwargs):
        raise AssertionError("the checker opened a session")

    for session in (tf.Session, tf.InteractiveSession):
        monkeypatch.setattr(session, "__init__", refuse)
    assert [finding.code for finding in check_shapes(loss)] == ["bare-squeeze"]
    assert graph.as_graph_def() == before
    assert psutil.Process().memory_info().rss - memory < 200e6  # the table is 32 GB


def test_it_works_from_eager_mode_and_leaves_it_on(graph):
    loss = classifier(*inputs(), rows=8)
    # A thread has no default graph of its own.
    with ThreadPoolExecutor(1) as pool:
        codes, eager = pool.submit(
            lambda: ([f.code for f in check_shapes(loss)], tf.executing_eagerly())
        ).result()
    assert (codes, eager) == (["fixed-batch-size"], True)


def test_the_graph_of_a_tf_function_can_be_checked():
    w = tf.get_variable("w", [4, 1])
    specs = tf.TensorSpec([None, 4]), tf.TensorSpec([None])
    traced = tf.function(lambda x, y: mse(y, tf.matmul(x, w)), autograph=False)
    (finding,) = check_shapes(traced.get_concrete_function(*specs).outputs[0])
    assert (finding.code, finding.severity) == ("cross-record-broadcast", "error")


def test_a_graph_deeper_than_pythons_stack():
    x, y = inputs()
    for _ in range(sys.getrecursionlimit() + 200):
        x = -x
    assert [finding.code for finding in check_shapes(classifier(x, y, 8))] == ["fixed-batch-size"]


@pytest.mark.parametrize("sizes", [[], [0], [2.5], 32, "32"])
def test_bad_batch_sizes(sizes):
    with pytest.raises(ValueError, match="batch_sizes must list positive whole numbers"):
        check_shapes(classifier(*inputs()), batch_sizes=sizes)


def test_a_loss_that_is_no_graph_tensor():
    with pytest.raises(TypeError, match="must be a tensor of a TensorFlow graph, not float"):
        check_shapes(1.0)


def test_private_api_gives_a_functions_definition_and_its_ops(graph):
    call = tf.function(lambda: tf.constant(1.0, name="one"), autograph=False)().op
    definition, body = registered_function(graph, call.get_attr("f").name)
    assert "one" in [node.name for node in definition.node_def]
    assert body.get_operation_by_name("one").traceback
    assert registered_function(graph, "absent") == (None, None)


def test_the_package_and_the_command_line_load_neither_tensorflow_nor_spark():
    code = (
        "import sys; from tfspark.lint.cli.main import main; main(['--explain', 'py-func']); "
        "sys.exit('tensorflow' in sys.modules or 'pyspark' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60, capture_output=True)
