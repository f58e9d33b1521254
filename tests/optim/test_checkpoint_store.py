"""Jobs that share a ``model_dir``, and folders with unusual names. No training is needed."""

import errno
import os
import subprocess
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import fresh_environment, python_command
from tfspark import TFSparkWarning, TrainingError
from tfspark.train import checkpoint_format
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.state import TrainingState
from tfspark.training_progress import TrainingProgress


@pytest.fixture(params=["local", "memory"])
def location(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def save(store, job, steps):
    for step in steps:
        store.save({"w": np.array([job, step])}, TrainingState(0, TrainingProgress(step)))


def resumed(location):
    store = CheckpointStore(location)
    store.prepare()
    store.resume_from(store.load(None)[2])
    return store


def contents(location):
    """The job and the step of each checkpoint, by run."""
    fs, root = fsspec.core.url_to_fs(location)
    runs = {}
    for path in fs.glob(f"{root}/run-*/step-*/manifest.json"):
        run, step = path.split("/")[-3:-1]
        weights = CheckpointStore(f"{location}/{run}/{step}").load(None)[0]
        runs.setdefault(run, []).append(tuple(weights["w"].tolist()))
    return {run: sorted(saved) for run, saved in runs.items()}


def test_the_second_job_to_resume_moves_to_a_new_run(location):
    save(CheckpointStore(location), 0, [1])
    first, second = resumed(location), resumed(location)
    save(first, 1, [2, 3, 4, 5])
    with pytest.warns(TFSparkWarning, match="another job has written .* go to run-2"):
        save(second, 2, [2])
    with pytest.warns(TFSparkWarning, match="go to run-1") as caught:
        save(first, 1, [6, 7])
    assert len(caught) == 1
    assert contents(location) == {"run-1": [(1, 5), (1, 6), (1, 7)], "run-2": [(2, 2)]}
    with fsspec.open(f"{location}/checkpoint") as pointer:
        assert b"run-2/step-2" in pointer.read()


@pytest.mark.filterwarnings("ignore:another job")
@pytest.mark.parametrize("order", [[1, 2], [1, 2, 1], [2, 1]])
@pytest.mark.parametrize("resumes", [True, False])
def test_jobs_that_overlapped_leave_no_newest_run_until_one_is_chosen(location, resumes, order):
    save(CheckpointStore(location), 0, [1])
    stores = {job: resumed(location) if resumes else CheckpointStore(location) for job in (1, 2)}
    for store in stores.values():
        store.prepare()
    for step, job in enumerate(order, 2):
        save(stores[job], job, [step])
    for version in (None, 3):
        with pytest.raises(TrainingError, match=r"several jobs .* run-2 \(step") as error:
            CheckpointStore(location).load(version)
        assert not isinstance(error.value, FileNotFoundError)  # which would start from scratch
    chosen = CheckpointStore(location)
    chosen.resume_from(CheckpointStore(f"{location}/run-2").load(None)[2])
    save(chosen, 3, [9])
    assert CheckpointStore(location).load(None)[0]["w"].tolist() == [3, 9]


def test_jobs_that_follow_each_other_leave_a_newest_run(location):
    for job in (1, 2):
        store = CheckpointStore(location)
        store.prepare()
        save(store, job, [1, 2])
    store = resumed(location)
    fs, root = fsspec.core.url_to_fs(location)
    fs.touch(f"{root}/run-2/.lock-of-a-killed-job")
    with pytest.warns(TFSparkWarning, match="go to run-3"):
        save(store, 3, [3])
    assert CheckpointStore(location).load(None)[0]["w"].tolist() == [3, 3]


def test_a_damaged_run_is_not_replaced_by_another_jobs(tmp_path):
    for job in (1, 2):
        save(CheckpointStore(tmp_path), job, [1])
    (tmp_path / "run-2/step-1/weights.index").write_bytes(b"")
    with pytest.raises(TrainingError, match="run-2/step-1 is damaged"):
        CheckpointStore(tmp_path).load(None)


@pytest.mark.parametrize(
    ("code", "remedy"), [(errno.ENOSPC, "free some space"), (errno.EROFS, "check the access")]
)
def test_a_disk_that_is_full_or_read_only(tmp_path, monkeypatch, code, remedy):
    def fail(*_):
        raise OSError(os.strerror(code))

    monkeypatch.setattr(checkpoint_format, "write", fail)
    with pytest.raises(TrainingError, match=f"{os.strerror(code)}.*{remedy}"):
        save(CheckpointStore(tmp_path), 1, [1])


@pytest.mark.filterwarnings("ignore:another job")
@pytest.mark.parametrize("resumes", [True, False])
def test_a_job_that_saves_during_anothers_save(location, monkeypatch, resumes):
    save(CheckpointStore(location), 0, [1])
    first, second = ((resumed if resumes else CheckpointStore)(location) for _ in range(2))
    write = checkpoint_format.write

    def write_after_the_other(*arguments):
        monkeypatch.undo()
        save(second, 2, [2, 3])
        return write(*arguments)

    monkeypatch.setattr(checkpoint_format, "write", write_after_the_other)
    save(first, 1, [2, 3])
    runs = [[each for each in saved if each[0]] for saved in contents(location).values()]
    assert [saved for saved in runs if saved] == [[(1, 2), (1, 3)], [(2, 2), (2, 3)]]


@pytest.mark.filterwarnings("ignore:another job")
def test_jobs_that_start_together_get_a_run_each(tmp_path):
    together = threading.Barrier(4)

    def job(number):
        store = CheckpointStore(tmp_path)
        together.wait()
        store.prepare()
        save(store, number, [1, 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))
    assert sorted(contents(str(tmp_path)).values()) == [[(n, 1), (n, 2)] for n in range(4)]


@pytest.mark.filterwarnings("ignore:another job")
def test_two_processes_resume_at_once(tmp_path):
    location = str(tmp_path / "model")
    save(CheckpointStore(location), 0, [1])
    script = f"""
        from tests.optim.test_checkpoint_store import resumed, save
        store = resumed({location!r})
        print("ready", flush=True)
        input()
        save(store, 2, range(2, 21))
        """
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    command = python_command(script, tmp_path)
    with subprocess.Popen(command, env=fresh_environment(), text=True, **pipes) as other:
        assert other.stdout.readline() == "ready\n"
        store = resumed(location)
        print(file=other.stdin, flush=True)
        save(store, 1, range(2, 21))
    assert other.returncode == 0
    runs = list(contents(location).values())
    for job in (1, 2):
        assert [(job, 18), (job, 19), (job, 20)] in runs


def test_a_checkpoint_that_is_pruned_while_it_loads(location, monkeypatch):
    running, read = CheckpointStore(location), checkpoint_format.read
    save(running, 1, [1])

    def read_too_late(folder):
        monkeypatch.undo()
        save(running, 1, [2, 3, 4])
        (folder / "weights.index").unlink(missing_ok=True)  # as if its download had been too late
        return read(folder)

    monkeypatch.setattr(checkpoint_format, "read", read_too_late)
    with warnings.catch_warnings(action="error", category=TFSparkWarning):
        assert CheckpointStore(location).load(None)[0]["w"].tolist() == [1, 4]


def test_resuming_from_before_a_damaged_checkpoint_leaves_it_alone(tmp_path):
    save(CheckpointStore(tmp_path), 0, [1, 2])
    (tmp_path / "run-1/step-2/weights.index").write_bytes(b"")
    with pytest.warns(TFSparkWarning, match="damaged"):
        store = resumed(tmp_path)
    save(store, 1, [2])
    assert sorted(os.listdir(tmp_path / "run-1")) == ["step-1", "step-2"]
    assert tf.train.load_variable(str(tmp_path), "w").tolist() == [1, 2]


NAMES = ["layers=[64, 32]", "what?*", "back\\slash", "modèle 日本 50%", "a#b{c}"]


@pytest.mark.parametrize("name", NAMES)
def test_a_folders_name_is_only_text(location, name):
    save(CheckpointStore(f"{location}/{name}"), 1, range(1, 6))
    save(resumed(f"{location}/{name}"), 1, [6])
    assert CheckpointStore(f"{location}/{name}/run-1").load(None)[0]["w"].tolist() == [1, 6]
    with pytest.raises(FileNotFoundError, match=r"it has 4, 5, 6$"):
        CheckpointStore(f"{location}/{name}").load(3)


def test_a_local_path_is_not_a_chain_of_urls(tmp_path):
    save(CheckpointStore(tmp_path / "sweep::1"), 1, [1])
    assert os.listdir(tmp_path) == ["sweep::1"]
    assert CheckpointStore(tmp_path / "sweep::1").load(None)[0]["w"].tolist() == [1, 1]
