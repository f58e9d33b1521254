"""Runs Keras's callbacks on the driver, in the order of ``model.fit``."""

import contextlib
import importlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfspark.distributed.messages import StepReport
from tfspark.errors import TrainingError
from tfspark.frontends.captures import is_variable, plain
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.log import logger
from tfspark.storage import locate
from tfspark.train.callbacks.callback_list import Callback
from tfspark.train.history import History
from tfspark.train.interrupts import Interrupts
from tfspark.training_progress import EvalResult, TrainingProgress
from tfspark.worker.config import Pauses

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
# Within an epoch, these read at most the logs, unless they save or log every so many batches.
_READ_ONLY_LOGS = {
    (package, name)
    for package in ("keras", "mlflow", "tf_keras")
    for name in (
        *("BackupAndRestore", "MlflowCallback", "ModelCheckpoint"),
        *("ProgbarLogger", "TensorBoard", "TerminateOnNaN"),
    )
}


class KerasCallbacks(Callback):
    """Hooks that may use the model run while the workers pause. The others follow the reports.

    Args:
        own_optimizer: False if an optim method takes the place of the model's optimizer.
        first_epoch: The number by which callbacks know the first epoch of this call.
    """

    def __init__(
        self,
        adapter: KerasAdapter,
        callbacks: Sequence[Any],
        history: History,
        own_optimizer: bool,
        first_epoch: int,
        interrupts: Interrupts,
    ) -> None:
        self._keras = importlib.import_module(adapter.package).callbacks
        self._adapter, self._given, self._history = adapter, list[Any](), history
        for given in callbacks:
            is_list = isinstance(given, self._keras.CallbackList)
            self._given += given.callbacks if is_list else [given]
        self._own_optimizer, self._epoch, self._interrupts = own_optimizer, first_epoch, interrupts
        for callback in self._given:
            if not isinstance(callback, self._keras.Callback):
                raise TypeError(
                    f"callbacks must be those of {adapter.package}, as the model is, not "
                    f"{callback!r:.60}; tfspark's triggers go in end_trigger="
                )
        if owner := self._user_of(_TEST_BATCH_HOOKS):
            raise ValueError(
                f"{owner} has hooks for each validation batch, but the workers validate all "
                "records in one pass; use on_test_begin and on_test_end"
            )
        if owner := self._user_of(_BATCH_HOOKS):
            logger.info(
                f"{owner} has batch hooks, so the workers wait for the driver after every step; "
                "if it reads only the logs, give it async_safe = True"
            )
        self.pauses = Pauses(
            each_step=owner is not None,
            before_validation=bool(owner or self._user_of(["on_test_begin"])),
            batch_logs=any(self._hooks(callback, _BATCH_HOOKS) for callback in self._given),
        )
        # Private attributes, since the callback keeps ``profile_batch`` in no other form.
        boards = (each for each in self._given if isinstance(each, self._keras.TensorBoard))
        self._profiling = [board for board in boards if board._should_trace]
        self._batch, self._logs = 0, dict[str, Any]()
        self._is_in_epoch = self._is_in_batch = self._is_in_test = False
        self._step: StepReport | None = None  # one whose batch hook is still due
        self._evaluated: tuple[EvalResult, Mapping[str, float]] | None = None

    @property
    def stop_training(self) -> bool:
        return bool(self._adapter.model.stop_training)

    def begin(self, position: TrainingProgress, steps: int, last_step: float) -> int:
        """Call ``on_train_begin``. Return how many epochs to skip, as for ``BackupAndRestore``."""
        model, epochs = self._adapter.model, None
        if last_step < math.inf:
            left = last_step - position.steps + position.epoch_steps
            epochs = self._epoch + math.ceil(left / steps)
        self._recorded = self._keras.History()  # last, so it sees what the others add to the logs
        self._list = self._keras.CallbackList(
            [*self._given, self._recorded], model=model, verbose=0, epochs=epochs, steps=steps
        )
        model.stop_training = False
        self._list.on_train_begin()
        self._compiled, self._rate = self._compilation(), self._unused_rate()
        skipped = max(0, self._adapter.restored_epoch(steps) - self._epoch)
        self._epoch += skipped
        self._batch, self._entry = 0 if skipped else position.epoch_steps, position.epochs + skipped
        if self._profiling:
            before = position.steps + (skipped and skipped * steps - position.epoch_steps)
            first = min(max(1, board._start_batch) for board in self._profiling)
            last = max(board._stop_batch for board in self._profiling)
            self.pauses = replace(self.pauses, profiled=range(before + first, before + last + 1))
        return skipped

    def on_resume(self) -> None:
        """Call the hooks that come before the next step."""
        if not self._is_in_epoch:
            self._is_in_epoch = True
            if not self._batch and self._adapter.is_eager:
                self._adapter.model.reset_metrics()
            self._list.on_epoch_begin(self._epoch)
        if self.pauses.each_step:
            self._begin_batch()
        self._check_model()

    def on_steps(self, reports: Sequence[StepReport]) -> None:
        if self.pauses.each_step:
            self._step = reports[-1]
        elif self.pauses.batch_logs:
            for report in reports:
                if self._interrupts.received:  # slow hooks may be far behind the workers
                    break
                self._end_batch(report.logs)

    def on_eval(self, result: EvalResult, training_metrics: Mapping[str, float]) -> None:
        self._evaluated = result, training_metrics

    def on_profile(self, content: bytes) -> None:
        for board in self._profiling:
            run = locate(board.log_dir) / "plugins" / "profile" / time.strftime("%Y_%m_%d_%H_%M_%S")
            run.make_folder()
            (run / "worker_0.xplane.pb").write_bytes(content)

    def on_diverged(self) -> None:
        self._end_batch({**self._logs, "loss": math.nan})

    def on_pause(self, is_before_validation: bool) -> None:
        if self._step is not None:
            step, self._step = self._step, None
            self._end_batch(step.logs)
        if is_before_validation:
            self._begin_test()
        elif self._evaluated is not None:
            (result, training_metrics), self._evaluated = self._evaluated, None
            self._end_test(dict(result.validation))
            self._logs |= result.validation
            if result.epoch_loss is not None:
                loss = {} if math.isnan(result.epoch_loss) else {"loss": result.epoch_loss}
                self._end_epoch({**training_metrics, **loss, **dict(result.validation)})
        self._check_model()

    def on_train_end(self) -> None:
        """Close a validation that an error has cut short.

        The model is back at an earlier step, so the hooks may reset only their own state.
        ``SwapEMAWeights`` would otherwise swap the wrong way in the next call.
        """
        if not self._is_in_test:
            return
        adapter, self._is_in_test = self._adapter, False
        weights = filter(is_variable, [*adapter.model.weights, *adapter.optimizer_variables()])
        variables = list(map(plain, weights))
        values = adapter.evaluate(variables)
        for callback in self._given:
            if self._hooks(callback, ["on_test_begin"]):
                with contextlib.suppress(Exception):  # such as a missing log; an error is under way
                    callback.on_test_end({})
        adapter.assign(variables, values)

    def end_stopped_epoch(self) -> None:
        """End an epoch that a hook has cut short."""
        if self._is_in_epoch and self._batch and self.stop_training:
            self._end_epoch(self._logs)

    def finish(self) -> None:
        """As in ``fit``, this is not called after an error, so that a backup is kept."""
        self._list.on_train_end(self._logs)

    def _begin_batch(self) -> None:
        if not self._is_in_batch:
            self._is_in_batch = True
            try:
                self._let_boards_trace(False)  # they would profile the driver
                self._list.on_train_batch_begin(self._batch)
            finally:
                self._let_boards_trace(True)

    def _let_boards_trace(self, may_trace: bool) -> None:
        for board in self._profiling:
            board._should_trace = may_trace

    def _end_batch(self, logs: Mapping[str, float]) -> None:
        self._begin_batch()
        self._logs, self._is_in_batch = dict(logs), False
        self._list.on_train_batch_end(self._batch, self._logs)
        self._batch += 1

    def _begin_test(self) -> None:
        if not self._is_in_test:
            self._is_in_test = True
            self._list.on_test_begin()

    def _end_test(self, validation: Mapping[str, float]) -> None:
        if validation:
            self._begin_test()
            self._is_in_test = False
            self._list.on_test_end({n.removeprefix("val_"): v for n, v in validation.items()})

    def _end_epoch(self, logs: Mapping[str, float]) -> None:
        recorded, epochs = self._recorded.history, self._history.epochs
        before = {name: len(values) for name, values in recorded.items()}
        self._list.on_epoch_end(self._epoch, dict(logs))
        self._logs = {n: own[-1] for n, own in recorded.items() if len(own) > before.get(n, 0)}
        self._epoch, self._entry, self._batch = self._epoch + 1, self._entry + 1, 0
        self._is_in_epoch = False
        if not epochs or epochs[-1]["epoch"] != self._entry:
            epochs.append({"epoch": self._entry, "records": 0, "seconds": 0.0})
        epochs[-1].update(self._logs)

    def _compilation(self) -> list[Any]:
        return [self._adapter.optimizer, getattr(self._adapter.model, "train_function", None)]

    def _unused_rate(self) -> float | None:
        adapter = self._adapter
        rate = None if self._own_optimizer or adapter.optimizer is None else adapter.rate()
        return None if rate is None else float(adapter.evaluate([rate])[0])

    def _check_model(self) -> None:
        if any(a is not b for a, b in zip(self._compilation(), self._compiled, strict=True)):
            raise TrainingError(
                "a callback compiled the model again, or remade its train_function, but the "
                "workers keep the step that they have; do that between two calls of optimize"
            )
        if self._unused_rate() != self._rate:
            raise TrainingError(
                "a callback changed the learning rate of the model's optimizer, but optimizer= "
                "takes its place; leave optimizer= out, or give the optim method a schedule"
            )

    def _hooks(self, callback: Any, names: Sequence[str]) -> list[Any]:
        """Those of the named hooks that the callback overrides."""
        hooks = (getattr(callback, name) for name in names)
        stock = [getattr(self._keras.Callback, name) for name in names]
        return [hook for hook in hooks if getattr(hook, "__func__", hook) not in stock]

    def _user_of(self, names: Sequence[str]) -> str | None:
        """The first callback that may use the model in one of these hooks."""
        for callback in self._given:
            saves_batches = getattr(callback, "save_freq", "epoch") not in ("epoch", False)
            saves_batches |= bool(getattr(callback, "log_every_n_steps", None))
            is_safe = names is _BATCH_HOOKS and getattr(callback, "async_safe", False)
            for hook in () if is_safe and not saves_batches else self._hooks(callback, names):
                module, name = (getattr(hook, key, "") for key in ("__module__", "__qualname__"))
                owner = module.partition(".")[0], name.partition(".")[0]
                if owner not in _READ_ONLY_LOGS or (saves_batches and names is _BATCH_HOOKS):
                    return type(callback).__name__
        return None
