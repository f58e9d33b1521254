"""Any orderly stop leaves a checkpoint of its last step, from which a run resumes as ``fit``."""

import contextlib
import os
import signal
import time

import keras
import pytest

from tests.frontends.keras.twins import BATCH, assert_same_variables, locally, mlp, twins
from tests.harness import classification, python_command, run
from tfspark import MaxEpoch, MaxIteration, TFDataset, TFOptimizer

DATA = classification(80)  # five steps


def optimizer_for(model, folder=None, data=DATA, batch_size=BATCH):
    dataset = TFDataset.from_ndarrays(data, batch_size, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, model_dir=folder, num_workers=2, progress=False)


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


class AtThirdStep(keras.callbacks.Callback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def on_train_batch_end(self, batch, logs=None):
        if batch == 2:
            self.act()


@pytest.mark.parametrize("how", ["end trigger", "stop_training", "SIGINT", "SIGTERM"])
def test_a_stop_in_mid_epoch(sc, tmp_path, how):
    first, second, theirs = *twins(lambda: mlp("adam")), twins(lambda: mlp("adam"))[0]
    optimizer, seen = optimizer_for(first, tmp_path), []
    if how == "end trigger":
        optimizer.optimize(MaxIteration(3))
    elif how == "stop_training":
        optimizer.optimize(callbacks=[AtThirdStep(lambda: setattr(first, "stop_training", True))])
    else:
        callbacks = [AtThirdStep(lambda: os.kill(os.getpid(), getattr(signal, how)))]
        stopped = pytest.raises(KeyboardInterrupt) if how == "SIGINT" else contextlib.nullcontext()
        with handling(signal.SIGTERM, lambda *_: seen.extend(tmp_path.glob("*/step-3"))), stopped:
            optimizer.optimize(callbacks=callbacks)
        assert bool(seen) == (how == "SIGTERM")  # the program's handler runs after the save
    assert [path.name for path in tmp_path.glob("run-1/step-*")] == ["step-3"]
    resumed = optimizer_for(second)
    resumed.load_checkpoint(tmp_path)
    assert resumed.optimize(MaxEpoch(1)).epochs[0]["records"] == 2 * BATCH
    locally(theirs, DATA, epochs=1)
    assert_same_variables(second.weights, theirs.weights)


@pytest.mark.parametrize("is_deferred", [True, False])
def test_sigterm_still_ends_the_process(tmp_path, is_deferred):
    script = f"""
        import contextlib, os, signal
        from tfspark.train.interrupts import Interrupts

        with Interrupts() as interrupts:
            try:
                with contextlib.nullcontext() if {is_deferred} else interrupts.at_once():
                    os.kill(os.getpid(), signal.SIGTERM)
                    print("stepped")
            finally:
                print("saved", flush=True)
        print("went on")
        """
    result = run(python_command(script, tmp_path), tmp_path, check=False)
    assert result.returncode == -signal.SIGTERM
    assert result.stdout.split() == ["stepped", "saved"][not is_deferred :]


def test_a_checkpoint_has_what_hooks_did_after_an_epoch_but_not_before_the_next(sc, tmp_path):
    def callbacks(model):
        def after(epoch, logs):
            model.optimizer.learning_rate.assign(model.optimizer.learning_rate * 3)

        before = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return [before, keras.callbacks.LambdaCallback(on_epoch_end=after)]

    first, second, theirs = *twins(mlp), twins(mlp)[0]
    optimizer_for(first, tmp_path).optimize(MaxEpoch(2), callbacks=callbacks(first))
    resumed = optimizer_for(second)
    resumed.load_checkpoint(tmp_path, 5)
    resumed.optimize(MaxEpoch(2), callbacks=callbacks(second))
    locally(theirs, DATA, callbacks=callbacks(theirs))
    assert_same_variables(second.weights, theirs.weights)


def test_ctrl_c_does_not_wait_behind_queued_hooks(sc):
    class Slow(keras.callbacks.Callback):
        async_safe, calls = True, 0

        def on_train_batch_end(self, batch, logs=None):
            self.calls += 1
            if batch == 5:
                time.sleep(0.5)  # the workers run ahead
                os.kill(os.getpid(), signal.SIGINT)

    slow = Slow()
    with pytest.raises(KeyboardInterrupt):
        optimizer_for(mlp(), data=classification(400), batch_size=2).optimize(callbacks=[slow])
    assert slow.calls == 6
