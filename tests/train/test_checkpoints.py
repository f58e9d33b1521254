import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.data.batches import planned_batches
from tests.harness import (
    assert_same,
    assert_short,
    classification,
    classifier,
    dataset_of,
    in_one_process,
    in_order,
    on_spark,
    optimizer_of,
    values,
    weight,
)
from tfspark import (
    SGD,
    Adam,
    EarlyStopping,
    Loss,
    MaxEpoch,
    MaxIteration,
    Plateau,
    SeveralIteration,
    TFSparkWarning,
    TrainingError,
    TriggerOr,
)
from tfspark.data.sampler import BatchSampler

ARRAYS = classification(40)
# Written by ``train`` below at format version 1. It must stay as it is, and go on loading.
VERSION_1 = Path(__file__).parent / "checkpoint-v1"


def train(dataset, folder, steps=8):
    optimizer = optimizer_of(classifier, dataset, Adam(0.01), model_dir=folder)
    optimizer.optimize(MaxIteration(steps), SeveralIteration(2))


def by_tensorflow(steps):
    batches = in_order(40, 16, 5)[:steps]
    return in_one_process(classifier, ARRAYS, batches, tf.train.AdamOptimizer(0.01).minimize)


def loaded(dataset, folder, version=None, **options):
    optimizer = optimizer_of(classifier, dataset, Adam(0.01), **options)
    optimizer.load_checkpoint(folder, version)
    return optimizer


def steps_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("run-*/step-*"))


@pytest.fixture(scope="module")
def dataset(sc):
    return dataset_of(sc, ARRAYS, 16)


@pytest.fixture(scope="module")
def original(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    train(dataset, folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def test_the_last_few_are_kept_and_open_in_tensorflow(dataset, folder):
    assert steps_in(folder) == ["run-1/step-4", "run-1/step-6", "run-1/step-8"]
    for path, steps in [
        (folder, 8),
        (folder / "run-1/step-4", 4),
        (folder / "run-1/step-6/weights", 6),
    ]:
        reader = tf.train.load_checkpoint(str(path))
        saved = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        assert_same(saved, by_tensorflow(steps))
    assert_same(values(loaded(dataset, folder, 6).sess), by_tensorflow(6))
    assert_same(values(loaded(dataset, folder / "run-1/step-4").sess), by_tensorflow(4))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_shuffled_run_resumes_mid_epoch_on_another_worker_count(sc, tmp_path, workers):
    seeded = dataset_of(sc, ARRAYS, 16, shuffle=True, seed=1)
    train(seeded, tmp_path, steps=4)
    optimizer = loaded(dataset_of(sc, ARRAYS, 16, shuffle=True), tmp_path, num_workers=workers)
    optimizer.optimize(MaxEpoch(3))
    assert_same(values(optimizer.sess), on_spark(classifier, seeded, 2, 3, Adam(0.01)))


def test_version_1_still_resumes(dataset):
    optimizer = loaded(dataset, VERSION_1)
    assert [(e["epoch"], e["records"]) for e in optimizer.optimize(MaxEpoch(4)).epochs] == [
        (3, 8),
        (4, 40),
    ]
    assert_same(values(optimizer.sess), by_tensorflow(12))


def test_trigger_and_schedule_state_resume_too(sc, tmp_path):
    features, labels = ARRAYS
    dataset = dataset_of(
        sc, ARRAYS, 16, validation=(features, np.where(np.arange(40) % 3, labels, (labels + 1) % 3))
    )
    end = TriggerOr(MaxEpoch(60), EarlyStopping("Loss", 4, restore_best_weights=True))

    def optimizer(**options):
        method = SGD(0.5, learningrate_schedule=Plateau("val_loss", 0.5, patience=0))
        return optimizer_of(classifier, dataset, method, val_method=Loss(), **options)

    whole, resumed = optimizer(model_dir=tmp_path), optimizer()
    epochs = whole.optimize(end).epochs
    resumed.load_checkpoint(tmp_path, 3 * (len(epochs) - 2))
    assert [e["Loss"] for e in resumed.optimize(end).epochs] == [e["Loss"] for e in epochs[-2:]]
    assert_same(values(resumed.sess), values(whole.sess), 0)


def test_an_fsspec_url(dataset):
    train(dataset, "memory://models/one")
    assert len(fsspec.filesystem("memory").glob("/models/one/run-1/step-*/manifest.json")) == 3
    assert_same(values(loaded(dataset, "memory://models/one").sess), by_tensorflow(8))


def test_a_resumed_run_keeps_its_folder_and_a_new_one_replaces_nothing(dataset, folder):
    loaded(dataset, folder, model_dir=folder).optimize(MaxIteration(10), SeveralIteration(2))
    train(dataset, folder, steps=2)
    assert steps_in(folder) == ["run-1/step-10", "run-1/step-6", "run-1/step-8", "run-2/step-2"]
    assert_same(values(loaded(dataset, folder).sess), by_tensorflow(2))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(
    "name", ["manifest.json", "weights.index", "optimizer.data-00000-of-00001"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(dataset, folder, name, harm):
    harm(folder / "run-1/step-8" / name)
    with pytest.warns(TFSparkWarning, match=f"step-8 is damaged \\({name}.*step 6"):
        assert_same(values(loaded(dataset, folder).sess), by_tensorflow(6))
    with pytest.raises(TrainingError, match="step-8 is damaged"):
        loaded(dataset, folder, 8)


def test_a_manifest_that_an_editor_saved_again_is_intact(dataset, folder):
    path = folder / "run-1/step-8/manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(values(loaded(dataset, folder).sess), by_tensorflow(8))


def test_a_checkpoint_that_does_not_fit_changes_nothing(dataset, folder):
    def wider(x, y):
        hidden = x @ weight("body/w", 4, 5) + weight("body/b", 5) + weight("new", 5)
        return tf.reduce_mean(hidden @ weight("head/w", 5, 4))

    optimizer = optimizer_of(wider, dataset)
    before = values(optimizer.sess)
    with pytest.raises(TrainingError) as error:
        optimizer.load_checkpoint(folder)
    assert "head/w: [5, 4] in the graph, [5, 3] in the checkpoint" in str(error.value)
    assert "new: [5] in the graph, but not in the checkpoint" in str(error.value)
    assert_same(values(optimizer.sess), before, 0)
    assert optimizer.optimize().epochs[0]["epoch"] == 1


def test_another_method_or_batch_size_gets_a_warning(sc, folder):
    optimizer = optimizer_of(classifier, dataset_of(sc, ARRAYS, 10), SGD(0.1, momentum=0.5))
    with pytest.warns(TFSparkWarning, match="another optim method"):
        optimizer.load_checkpoint(folder)
    with pytest.warns(TFSparkWarning, match="epoch 3, so that epoch starts again"):
        assert optimizer.optimize(MaxEpoch(3)).epochs[0]["records"] == 40


def test_as_many_other_records_start_the_epoch_again(sc, folder):
    optimizer = loaded(dataset_of(sc, classification(40, seed=1), 16), folder)
    with pytest.warns(TFSparkWarning, match="epoch 3, so that epoch starts again"):
        assert optimizer.optimize(MaxEpoch(3)).epochs[0]["records"] == 40


def test_what_cannot_be_loaded(dataset, folder):
    with pytest.raises(FileNotFoundError, match="has no checkpoint; "):
        loaded(dataset, folder / "elsewhere")
    with pytest.raises(TrainingError, match="no checkpoint of step 5; it has 4, 6, 8"):
        loaded(dataset, folder, 5)
    path = folder / "run-1/step-8/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(TrainingError, match=r"format version 99.*upgrade tfspark"):
        loaded(dataset, folder)


def test_an_unwritable_model_dir_fails_before_training(dataset, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TrainingError, match="cannot write a checkpoint") as error:
        train(dataset, tmp_path / "file" / "model")
    assert_short(error, lines=1)


def test_the_shuffle_is_part_of_the_format():
    """A checkpoint holds a seed and a step, so a run resumes rightly only while these hold."""
    batches = planned_batches(BatchSampler(10, 4, 1, seed=1), epoch=1)
    assert [batch.tolist() for batch in batches] == [[9, 8, 0, 3], [5, 2, 1, 4], [6, 7]]
