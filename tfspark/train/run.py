"""What a ``TFOptimizer`` keeps between its calls, and how one ``optimize()`` is put together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tfspark import waiting
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.whole_step import Methods
from tfspark.data.schema import Split
from tfspark.errors import TrainingError
from tfspark.frontends import tensor_args
from tfspark.frontends.function import FunctionFrontend
from tfspark.frontends.keras.training import KerasTraining
from tfspark.log import logger
from tfspark.optim.clipping import Clipping
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.train.callbacks.callback_list import CallbackList
from tfspark.train.callbacks.diagnostics import NonFiniteWarning, SpeedHint
from tfspark.train.callbacks.history_recorder import HistoryRecorder
from tfspark.train.callbacks.keras_callbacks import KerasCallbacks
from tfspark.train.callbacks.keras_metrics import KerasMetrics
from tfspark.train.callbacks.progress_bar import progress_bar
from tfspark.train.callbacks.tensorboard import TensorBoard, TrainSummary, ValidationSummary
from tfspark.train.config import TrainerConfig
from tfspark.train.history import History
from tfspark.train.interrupts import Interrupts
from tfspark.train.resuming import take_over
from tfspark.train.trainer import FitOptions, Trainer
from tfspark.training_progress import TRAINING_LOSS
from tfspark.triggers import EveryEpoch, MaxEpoch, MinLoss, Trigger, require_trigger


class TrainingRun:
    """The internal side of a ``TFOptimizer``. Other packages get it from ``run_of``."""

    def __init__(
        self,
        model: ModelSpec | KerasTraining,
        methods: Methods | None,
        records: DistributedDataset,
        config: TrainerConfig,
    ) -> None:
        self._compile = compile_spec = partial(config.trainer, methods=methods, records=records)
        self.keras = model if isinstance(model, KerasTraining) else None
        with waiting.shown(config.progress), waiting.Wait("tracing and compiling the model"):
            if isinstance(model, KerasTraining):
                with records.reading_ahead():
                    self.trainer: Trainer = model.trace(compile_spec)
            else:
                self.trainer = compile_spec(model)
        self.function: FunctionFrontend | None = None
        self.clipping = config.clipping
        self.train_summary: TrainSummary | None = None
        self.val_summary: ValidationSummary | None = None
        self._shows_progress, self._has_hinted = config.progress, False

    def retrace_if_changed(self) -> None:
        """Compile a Keras model again if it has changed, and keep the counters and the state."""
        if self.keras is not None and self.keras.has_changed():
            earlier, self.trainer = self.trainer, self.keras.trace(self._compile)
            take_over(self.trainer, earlier.state)

    def fit(
        self,
        epochs: int,
        after: TrainingRun | None,
        checkpoint_trigger: Trigger | None = None,
        callbacks: Sequence[Any] = (),
        first_epoch: int = 0,
    ) -> History:
        """Train for more epochs, with the counters and the optimizer state of ``after``."""
        if after is not None:
            take_over(self.trainer, replace(after.trainer.state, seed=self.trainer.state.seed))
        end_trigger = MaxEpoch(self.trainer.state.position.epochs + epochs)
        return self.optimize(end_trigger, checkpoint_trigger, callbacks, first_epoch)

    def optimize(
        self,
        end: Trigger | None,
        checkpoint: Trigger | None,
        callbacks: Any = (),
        first_epoch: int | None = None,
    ) -> History:
        """Keras's callbacks count the epochs from ``first_epoch``, or else over all calls."""
        end = MaxEpoch(1) if end is None else require_trigger("end_trigger", end)
        checkpoint = EveryEpoch() if checkpoint is None else checkpoint
        require_trigger("checkpoint_trigger", checkpoint)
        trainer = self.trainer
        end.check(trainer.metrics)
        trainer.watch_for_best(end)
        position = trainer.state.position
        checkpoint.check(trainer.metrics)
        for method in trainer.train_step.methods:
            method.learningrate_schedule.check(trainer.metrics)
        if trainer.model.loss is None:
            self._check_own_step(trainer.model, [*end.members(), *checkpoint.members()])
        if end.fires(position):
            if first_epoch is None and trainer.has_other_records():
                raise TrainingError(
                    f"the checkpoint has already reached {end!r}, but on other records, so these "
                    "would not be trained on; to train them from its weights, call warm_start in "
                    "place of load_checkpoint"
                )
            logger.info(
                "nothing to train: %r counts over all calls, and %d epochs (%d steps) are done",
                *(end, position.epochs, position.steps),
            )
        if self.keras is not None:
            self.keras.check()
        history, tensorboard = History(), TensorBoard(self.train_summary, self.val_summary)
        bars = [progress_bar(history)] if self._shows_progress else []
        hint = SpeedHint(history, self._has_hinted, trainer.train_step.step_spec)
        interrupts = Interrupts()
        hooks = self._start_keras_callbacks(callbacks, history, end, first_epoch, interrupts)
        pauses = hooks[0].pauses if hooks else None
        options = FitOptions(end, checkpoint, tensorboard.triggers, self.clipping, pauses)
        try:
            own = HistoryRecorder(history), tensorboard, *bars, hint, NonFiniteWarning()
            metrics = [KerasMetrics(self.keras.converter)] if self.keras else []
            with (
                waiting.shown(self._shows_progress),
                interrupts,
                CallbackList(*own, *metrics, *hooks) as callback_list,
            ):
                trainer.train(options, callback_list, interrupts)
        finally:
            self._has_hinted = hint.was_given
        for each in hooks:
            each.end_stopped_epoch()
        if self.keras is not None and history.epochs and not trainer.has_restored_best:
            self.keras.finish()
        for each in hooks:
            each.finish()
        return history

    def _start_keras_callbacks(
        self,
        callbacks: Any,
        history: History,
        end: Trigger,
        first_epoch: int | None,
        interrupts: Interrupts,
    ) -> list[KerasCallbacks]:
        """Call the hooks that come before the first step, since they may change the weights."""
        if not (callbacks := tensor_args.listed(callbacks)):
            return []
        if self.keras is None:
            raise ValueError(
                "callbacks need a Keras model; for a loss or a function, use triggers, schedules "
                "and summaries"
            )
        trainer, position = self.trainer, self.trainer.state.position
        first = position.epochs if first_epoch is None else first_epoch
        own_optimizer = not trainer.train_step.methods
        hooks = KerasCallbacks(
            self.keras.converter.adapter, callbacks, history, own_optimizer, first, interrupts
        )
        with waiting.shown(self._shows_progress):
            steps = trainer.dataset.epoch_plan(Split.TRAINING, 1, None).steps
        if skipped := hooks.begin(position, steps, end.last_step(position, steps)):
            trainer.state = trainer.state.after_epochs(skipped, steps)
        if not end.fires(trainer.state.position):
            hooks.on_resume()
        return [hooks]

    def _check_own_step(self, model: ModelSpec, triggers: Sequence[Trigger]) -> None:
        if self.clipping != Clipping() and not model.optimizer_calls:
            raise ValueError(
                "train_step gives its gradients to no optimizer outside tf.cond and tf.function, "
                "so tfspark cannot clip them; clip them in train_step"
            )
        for trigger in () if "loss" in model.logs else triggers:
            if isinstance(trigger, MinLoss) or getattr(trigger, "monitor", None) == TRAINING_LOSS:
                raise ValueError(
                    f"{type(trigger).__name__} watches the loss, but train_step returns only "
                    f'{list(model.logs)}; have it return a "loss" too'
                )
