"""Progress, History and summaries."""

import io
import re
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.harness import classification, classifier, dataset_of, optimizer_of, values
from tfspark import (
    SGD,
    EveryEpoch,
    History,
    Loss,
    MaxEpoch,
    SeveralIteration,
    Step,
    TFOptimizer,
    TrainingError,
    TrainSummary,
    ValidationSummary,
)
from tfspark.distributed.messages import Timings
from tfspark.train.trainer import Trainer

ARRAYS = classification(40)


def test_summaries_agree_with_the_history_and_open_in_tensorboard(sc, tmp_path):
    dataset = dataset_of(sc, ARRAYS, 16, validation=ARRAYS)
    optimizer = optimizer_of(
        classifier, dataset, SGD(0.1, learningrate_schedule=Step(2, 0.5)), val_method=Loss()
    )
    training, validation = TrainSummary(tmp_path, "app"), ValidationSummary(tmp_path, "app")
    training.set_summary_trigger("LearningRate", SeveralIteration(2))
    training.set_summary_trigger("Parameters", EveryEpoch())
    optimizer.set_train_summary(training)
    optimizer.set_val_summary(validation)
    epochs = optimizer.optimize().epochs + optimizer.optimize(MaxEpoch(2)).epochs

    steps, losses, _ = np.transpose(training.read_scalar("Loss"))
    assert steps.tolist() == [1, 2, 3, 4, 5, 6]
    means = np.average(losses.reshape(2, 3), axis=1, weights=[16, 16, 8])
    assert [epoch["loss"] for epoch in epochs] == pytest.approx(means)
    assert len(training.read_scalar("Throughput")) == 6
    np.testing.assert_allclose(
        np.array(training.read_scalar("LearningRate"))[:, :2], [[2, 0.1], [4, 0.05], [6, 0.025]]
    )
    np.testing.assert_allclose(
        np.array(validation.read_scalar("Loss"))[:, :2],
        [[3, epochs[0]["Loss"]], [6, epochs[1]["Loss"]]],
    )
    assert (
        training.read_scalar("unknown") == TrainSummary(tmp_path, "other").read_scalar("Loss") == []
    )

    board = EventAccumulator(str(tmp_path / "app" / "train"), {"histograms": 0}).Reload()
    assert [event.value for event in board.Scalars("Loss")] == losses.tolist()
    histogram = board.Histograms("head/w")[-1].histogram_value
    assert (histogram.max, sum(histogram.bucket)) == (values(optimizer.sess)["head/w"].max(), 15)


def test_the_first_loss_is_that_of_the_initial_weights(sc, graph):
    x, y = dataset_of(sc, ARRAYS, 40).tensors
    loss = classifier(x, y)
    optimizer = TFOptimizer(loss, SGD(0.1))
    expected = optimizer.sess.run(loss, {x: ARRAYS[0], y: ARRAYS[1]})
    history = optimizer.optimize()
    assert history.epochs[0]["loss"] == pytest.approx(expected)
    assert history.epochs[0]["seconds"] == pytest.approx(sum(history.timing.values()))


def test_an_unwritable_log_dir_fails_before_training(sc, tmp_path):
    (tmp_path / "file").touch()
    optimizer = optimizer_of(classifier, dataset_of(sc, ARRAYS, 16))
    optimizer.set_train_summary(TrainSummary(tmp_path / "file", "app"))
    with pytest.raises(TrainingError, match="cannot write summaries"):
        optimizer.optimize()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(sc, monkeypatch, stream, **options):
    optimizer = TFOptimizer(classifier(*dataset_of(sc, ARRAYS, 16).tensors), SGD(0.1), **options)
    monkeypatch.setattr(sys, "stderr", stream)
    optimizer.optimize(MaxEpoch(3))
    return stream.getvalue()


def test_plain_lines_off_a_terminal(sc, graph, monkeypatch):
    figures = r"loss \d\.\d+, [\d,]+ records/s"
    lines = "".join(rf"epoch {n}: {figures}, \d\d:\d\d left\n" for n in (1, 2))
    lines += rf"epoch 3: {figures}\n"
    assert re.fullmatch(lines, shown(sc, monkeypatch, io.StringIO()))


def test_one_bar_on_a_terminal(sc, graph, monkeypatch):
    text = shown(sc, monkeypatch, Terminal())
    assert text.count("\n") == 1
    assert re.match(
        r"epoch 3 100%\|.*\| 9/9 steps, loss \d\.\d+, [\d,]+ records/s", text.split("\r")[-1]
    )


def test_progress_can_be_switched_off(sc, graph, monkeypatch):
    assert shown(sc, monkeypatch, Terminal(), progress=False) == ""


@pytest.mark.parametrize(
    ("seconds", "hint"),
    [
        ((1, 9, 30, 0, 0), "75% of the training time went into the all-reduce"),
        ((30, 9, 1, 0, 0), "75% of the training time went into preparing batches"),
        ((9, 30, 9, 0, 0), None),
        ((0, 0, 3, 0, 0), None),
    ],
)
def test_a_hint_comes_once_when_something_else_dominates(sc, monkeypatch, caplog, seconds, hint):
    def pretend(trainer, fit_options, callbacks, interrupts):
        for step in (1, 2):
            callbacks.on_report(Timings(step, np.array([seconds], float)))

    monkeypatch.setattr(Trainer, "train", pretend)
    optimizer = optimizer_of(classifier, dataset_of(sc, ARRAYS, 16))
    optimizer.optimize()
    optimizer.optimize()
    assert caplog.text.count(hint or "training time") == (hint is not None)


def test_history_as_a_table_and_a_plot():
    epochs = [
        {"epoch": 3, "loss": 0.5, "records": 9, "seconds": 1.0, "accuracy": 0.1},
        {"epoch": 4, "loss": 0.2, "records": 9, "seconds": 2.0, "accuracy": 0.3, "val_loss": 0.4},
    ]
    history = History(epochs)
    assert history.to_pandas().loc[4].to_dict() | {"epoch": 4} == epochs[1]
    assert "<td>0.4</td>" in history._repr_html_()
    lines = {
        (axes.get_title(), line.get_label()): line.get_xydata().tolist()
        for axes in history.plot().axes
        for line in axes.lines
    }
    assert lines == {
        ("loss", "loss"): [[3, 0.5], [4, 0.2]],
        ("loss", "val_loss"): [[4, 0.4]],
        ("accuracy", "accuracy"): [[3, 0.1], [4, 0.3]],
    }
    assert History().to_pandas().empty
    with pytest.raises(ValueError, match="has no 'acc'"):
        history.plot("acc")
