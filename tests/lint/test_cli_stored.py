"""SavedModels, MetaGraphs and GraphDefs."""

import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from tests.lint.cases.blocks import dense, mse, xent
from tfspark.lint.cli.discovery import locate
from tfspark.lint.cli.main import main
from tfspark.lint.cli.stored import check_stored
from tfspark.lint.cli.targets import Target
from tfspark.lint.scripts.script_run import CannotCheck


def check(path, loss):
    kind, located, _ = locate(str(path))
    return check_stored(Target(kind, located, loss=loss))


def codes(path, loss):
    return [finding.code for finding in check(path, loss)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One graph, with a right and a wrong loss, in every format."""
    folder = tmp_path_factory.mktemp("stored graphs")
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x, y = tf.placeholder(tf.float32, [None, 4], "x"), tf.placeholder(tf.int32, [None], "y")
        hashed = tf.sign(tf.matmul(x, tf.get_variable("planes", [4, 4], trainable=False)))
        logits = dense(hashed, 3)
        tf.identity(xent(y, logits), "right_loss")
        wrong = tf.identity(xent(y, tf.nn.softmax(logits)), "wrong_loss")
        session.run(tf.global_variables_initializer())
        tf.train.export_meta_graph(str(folder / "model.meta"))
        tf.train.export_meta_graph(str(folder / "meta.pbtxt"), as_text=True)
        tf.saved_model.simple_save(session, str(folder / "export"), {"x": x}, {"wrong_loss": wrong})
        frozen = tf.graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), ["right_loss", "wrong_loss"]
        )
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    text = text_format.MessageToString(frozen)
    (folder / "frozen.pbtxt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


@pytest.mark.parametrize(
    "name",
    ["model.meta", "meta.pbtxt", "export", "export/saved_model.pb", "frozen.pb", "frozen.pbtxt"],
)
def test_each_format(folder, name):
    assert codes(folder / name, "right_loss:0") == []
    (finding,) = check(folder / name, "wrong_loss")
    assert (finding.code, finding.line) == ("squashed-logits", None)
    assert finding.filename.startswith(str(folder)) and "made by op 'Softmax'" in finding.details[0]


def test_through_the_command(folder, capsys):
    assert main([str(folder / "model.meta"), "--loss", "wrong_loss", "--format", "github"]) == 1
    assert capsys.readouterr().out.startswith("::warning file=")


def test_a_saved_model_of_tensorflow_2(tmp_path):
    model = tf2.Module()
    model.w = tf2.Variable(tf2.ones([4, 1]))

    @tf2.function(input_signature=[tf2.TensorSpec([None, 4]), tf2.TensorSpec([None])])
    def losses(x, y):
        prediction = tf2.matmul(x, model.w)
        return {"wrong": mse(y, prediction), "right": mse(y, prediction[:, 0])}

    tf2.saved_model.save(model, str(tmp_path), signatures={"train": losses})
    assert codes(tmp_path, "right") == []
    assert codes(tmp_path, "train/wrong") == ["cross-record-broadcast"]


def test_an_unknown_op_gives_an_unknown_shape(tmp_path, graph):
    x, y = tf.placeholder(tf.float32, [None, 4], "x"), tf.placeholder(tf.float32, [None], "y")
    _, custom = tf.identity_n([x, x], "custom")
    tf.identity(mse(y, dense(custom, 1)), "after")
    tf.reduce_mean(tf.identity(dense(x, 1, "pairs") - y, "search"), name="searched")
    tf.add(tf.reduce_sum(custom), mse(y, dense(x, 1, "other")), "beside")
    stored = graph.as_graph_def()
    for node in stored.node:
        if node.name in ("custom", "search"):
            node.op = "SomeVendorsOp"
    (tmp_path / "graph.pb").write_bytes(stored.SerializeToString())
    assert codes(tmp_path / "graph.pb", "after") == codes(tmp_path / "graph.pb", "searched") == []
    assert codes(tmp_path / "graph.pb", "beside") == ["cross-record-broadcast"]


@pytest.mark.parametrize(
    ("loss", "complaint"),
    [
        (None, "name the loss with --loss NAME; perhaps .*right_loss"),
        ("wrong_los", "no tensor 'wrong_los'; perhaps wrong_loss"),
        ("wrong_loss:3", "no tensor 'wrong_loss:3'"),
        ("init", "an op with no value"),
    ],
)
def test_a_loss_that_is_not_there(folder, loss, complaint):
    with pytest.raises(CannotCheck, match=complaint):
        check(folder / "model.meta", loss)


@pytest.mark.parametrize("content", [b"", b"not a graph", b"\xff\x00\x17" * 9])
def test_a_file_that_is_no_graph(tmp_path, content):
    (tmp_path / "graph.pb").write_bytes(content)
    with pytest.raises(CannotCheck, match="holds no TensorFlow graph"):
        check(tmp_path / "graph.pb", "loss")
