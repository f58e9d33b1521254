"""Saving and loading against a real S3 server."""

import itertools
import shutil
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import s3fs
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import harness
from tests.harness import assert_short
from tests.storage.models import KINDS, ONE, keras_model, log, save_checkpoint
from tfspark import (
    MaxEpoch,
    TFNet,
    TFSparkWarning,
    TrainingError,
    TrainSummary,
    check_writable,
)
from tfspark.train.callbacks import event_files
from tfspark.train.callbacks.tensorboard import TensorBoard
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.state import TrainingState
from tfspark.training_progress import TrainingProgress


def scores(folder):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars("score")]


def from_keras_weights(path):
    model = keras_model(0).model
    model.load_weights(path)
    return model.get_weights()[0]


def from_frozen(path):
    graph = tf.compat.v1.GraphDef.FromString((path / "frozen_inference_graph.pb").read_bytes())
    return next(tf.make_ndarray(n.attr["value"].tensor) for n in graph.node if n.op == "Const")


WITHOUT_TFSPARK = {
    "checkpoints": lambda path: tf.train.load_variable(str(path), "w"),
    "logs": lambda path: scores(path / "app" / "train"),
    "export": lambda path: tf.train.load_variable(f"{path}/variables/variables", "w"),
    "model.keras": lambda path: keras.models.load_model(path)(ONE),
    "model.weights.h5": from_keras_weights,
    "frozen": from_frozen,
    "saver": lambda path: tf.train.load_variable(str(path.parent), "w"),
    "bundle": lambda path: tf.train.load_variable(
        str(path.parent), "layer_with_weights-0/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tfspark_and_the_formats_own_readers_load_what_was_saved(s3, fetch, kind):
    save, load = KINDS[kind]
    save(f"{s3}/a [1]/{kind}", 3)
    assert load(f"{s3}/a [1]/{kind}") == 3
    assert np.ravel(WITHOUT_TFSPARK[kind](fetch(f"{s3}/a [1]") / kind)).tolist() == [3]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "logs"])
def test_a_missing_model_is_told_from_a_lost_connection(s3, link, kind):
    with pytest.raises(FileNotFoundError, match=s3):
        KINDS[kind][1](f"{s3}/{kind}")
    link.is_cut = True
    with pytest.raises(OSError, match=f"cannot access {s3}") as error:
        KINDS[kind][1](f"{s3}/{kind}")
    assert not isinstance(error.value, FileNotFoundError)
    assert_short(error, lines=1)


def test_wrong_keys_fail_before_training_and_do_not_look_like_a_first_run(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(TrainingError, match="cannot write a checkpoint to s3://"):
        CheckpointStore(s3).prepare()
    with pytest.raises(TrainingError, match="cannot write summaries to s3://"):
        TensorBoard(TrainSummary(s3, "app"), None).on_train_begin()
    for act in (check_writable, KINDS["checkpoints"][1]):
        with pytest.raises(OSError, match="the credentials") as error:
            act(s3)
        assert not isinstance(error.value, FileNotFoundError)


def cuts(link, save):
    """Cut ``save(number)`` in each of its requests in turn, and yield the number and the error."""
    for number in itertools.count():
        link.cut_in(number)
        try:
            save(number)
        except (OSError, TrainingError) as error:
            assert link.is_cut
            link.mend()
            yield number, str(error)
        else:
            assert number > 0
            assert not link.is_cut
            link.mend()
            return


@pytest.mark.filterwarnings("error:the checkpoint")  # "... is damaged"
def test_a_checkpoint_that_is_cut_short_leaves_the_last(s3, link):
    def save(cut):
        link.mend()
        store = CheckpointStore(f"{s3}/{cut}")
        save_checkpoint(None, 1, store)
        link.cut_in(cut)
        save_checkpoint(None, 2, store)

    load = KINDS["checkpoints"][1]
    found = [load(f"{s3}/{cut}") for cut, _ in cuts(link, save)]
    # The lock, three files and the manifest; then the lock's removal and TensorFlow's pointer.
    assert found == [1] * 5 + [2] * 2


def test_an_export_that_is_cut_short_does_not_load_and_can_be_repeated(s3, link, fetch):
    save, load = KINDS["export"]
    for cut, _ in cuts(link, lambda cut: save(f"{s3}/{cut}", 1)):
        assert not tf.saved_model.contains_saved_model(str(fetch(f"{s3}/{cut}")))
        with pytest.raises(FileNotFoundError, match="holds no saved_model"):
            load(f"{s3}/{cut}")
    save(f"{s3}/{cut}", 2)
    with pytest.raises(FileExistsError, match="not empty"):
        save(f"{s3}/{cut}", 3)
    assert (cut, load(f"{s3}/{cut}")) == (2, 2)


#: What loads after a cut in each request that replaces 1 by 2. With several files, those are the
#: uploads, the removal of the file that readers look for, the copies, and the drafts' removal.
AFTER_A_CUT = {
    "model.keras": [1],
    "model.weights.h5": [1],
    "frozen": [1] * 3 + [None] * 2 + [2] * 2,
    "bundle": [1] * 4 + [None] * 2 + [2] * 4,
    "saver": [1] * 5 + [None] * 3 + [2] * 5,
}


@pytest.mark.parametrize("kind", [kind for kind in AFTER_A_CUT if kind in KINDS])
def test_a_model_that_is_replaced_is_never_lost_or_mixed(s3, link, fetch, kind):
    save, load = KINDS[kind]

    def replace(cut):
        link.mend()
        save(f"{s3}/{cut}/{kind}", 1)
        link.cut_in(cut)
        save(f"{s3}/{cut}/{kind}", 2)

    found = []
    for cut, error in cuts(link, replace):
        try:
            found.append(load(f"{s3}/{cut}/{kind}"))
        except FileNotFoundError:  # all was uploaded, and the error says where to
            found.append(None)
            draft = error.partition("are whole in ")[2].partition(",")[0]
            assert load(draft if kind == "frozen" else f"{draft}/{kind}") == 2
    assert found == AFTER_A_CUT[kind]
    save(f"{s3}/0/{kind}", 3)
    assert np.ravel(WITHOUT_TFSPARK[kind](fetch(f"{s3}/0") / kind)).tolist() == [3]


@pytest.mark.cluster
def test_an_upload_in_parts_that_is_cut_short(s3, link):
    store, weights = CheckpointStore(s3), np.random.default_rng(0).random(15_000_000)
    store.save({"w": weights}, TrainingState(0, TrainingProgress(1)))
    link.cut_in(4)  # after the lock, the pointer, the upload's start and its first part
    with pytest.raises(TrainingError, match="cannot write a checkpoint"):
        store.save({"w": -weights}, TrainingState(0, TrainingProgress(2)))
    link.mend()
    np.testing.assert_array_equal(CheckpointStore(s3).load(None)[0]["w"], weights)


def test_old_checkpoints_are_removed(s3, fetch):
    store = CheckpointStore(s3)
    for step in range(1, 5):
        save_checkpoint(None, step, store)
    assert sorted(path.name for path in fetch(f"{s3}/run-1").iterdir()) == [
        f"step-{step}" for step in (2, 3, 4)
    ]


def test_a_file_is_kept_without_overwrite(s3):
    keras_model(1).save_model(f"{s3}/model.keras", overwrite=False)
    with pytest.raises(FileExistsError, match="pass overwrite=True"):
        keras_model(2).save_model(f"{s3}/model.keras", overwrite=False)


def test_a_saved_model_reads_its_assets_after_it_is_loaded(s3, tmp_path):
    (tmp_path / "number").write_text("3")
    module = tf.Module()
    module.file = tf.saved_model.Asset(str(tmp_path / "number"))

    @tf.function(input_signature=[tf.TensorSpec([None, 1])])
    def scale(x):
        return x * tf.strings.to_number(tf.io.read_file(module.file))

    tf.saved_model.save(module, str(tmp_path / "model"), scale)
    s3fs.S3FileSystem().put(str(tmp_path / "model"), s3, recursive=True)
    assert TFNet.from_saved_model(s3).forward(ONE).item() == 3


def test_summaries_arrive_during_a_run_and_outlast_a_cut(s3, link, fetch, monkeypatch):
    def wait_for(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    monkeypatch.setattr(event_files, "UPLOAD_SECONDS", 0.05)
    monkeypatch.setattr(event_files, "FILE_BYTES", 200)
    summary = TrainSummary(s3, "app")
    board = TensorBoard(summary, None)
    board.on_train_begin()
    log(board, 0, 0)
    wait_for(lambda: summary.read_scalar("score"))
    link.cut_in(0)
    for step in range(1, 10):
        log(board, step, step)
    wait_for(lambda: link.is_cut)
    assert scores(fetch(summary.folder)) == [0]
    link.mend()
    wait_for(lambda: len(summary.read_scalar("score")) == 10)
    folder = fetch(summary.folder)
    assert scores(folder) == list(range(10))
    assert len(list(folder.iterdir())) > 1
    link.is_cut = True
    log(board, 10, 10)
    with pytest.warns(TFSparkWarning, match="cannot upload the last summaries") as caught:
        board.on_train_end()
    kept = Path(str(caught[0].message).rpartition("copy them from ")[2])
    assert scores(kept)[-1] == 10
    shutil.rmtree(kept)


@pytest.mark.cluster
def test_a_run_that_keeps_everything_on_s3(sc, s3):
    arrays = harness.classification(40)
    dataset, summary = harness.dataset_of(sc, arrays, 10), TrainSummary(s3, "app")
    for epochs in (1, 2):
        optimizer = harness.optimizer_of(
            harness.classifier, dataset, model_dir=f"{s3}/model", num_workers=1
        )
        if epochs == 2:
            optimizer.load_checkpoint(f"{s3}/model")
        optimizer.set_train_summary(summary)
        optimizer.optimize(MaxEpoch(epochs))
    expected = harness.in_one_process(harness.classifier, arrays, harness.in_order(40, 10))
    harness.assert_same(harness.values(optimizer.sess), expected)
    assert [row[0] for row in summary.read_scalar("Loss")] == list(range(1, 9))

    with optimizer.sess.graph.as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None, 3])
        (head,) = tf.compat.v1.global_variables("head/w")
        optimizer.export_saved_model(f"{s3}/export", x, x @ tf.transpose(head))
    found = TFNet.from_saved_model(f"{s3}/export").predict(np.eye(3, dtype=np.float32)).collect()
    np.testing.assert_allclose(found, expected["head/w"].T, atol=1e-5)
