"""The driver's loop: it launches the workers, and relaunches them after a loss or a resize."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from tfspark.compiler.batch_sizes import BatchSizes, default_workers
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.train_step import TrainStep
from tfspark.data.bucket_sampler import BucketBatchSampler
from tfspark.data.epochs import EpochPlan
from tfspark.data.schema import Split
from tfspark.distributed.messages import Diverged, InitialState, Report, Resume, Snapshot
from tfspark.errors import ClusterError, DataError, DiskError
from tfspark.graph import failed_ops
from tfspark.graph.source_map import line_of_failed_op
from tfspark.graph.variable_store import VariableStore
from tfspark.log import logger, warn
from tfspark.metrics.methods import Metrics
from tfspark.optim.clipping import Clipping
from tfspark.spark.coordinator import Coordinator, StaleRecords, WorkerError, WorkerLost
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.resizing import Resize
from tfspark.spark.slots import SlotSearch, SlotShortage, WorkerCount
from tfspark.train.callbacks.callback_list import CallbackList
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.interrupts import Interrupts
from tfspark.train.non_finite import describe_non_finite
from tfspark.train.preprocessing_state import Preprocessing
from tfspark.train.slot_names import slot_names
from tfspark.train.snapshots import Snapshots
from tfspark.train.state import TrainingState
from tfspark.triggers import Trigger, find_early_stopping
from tfspark.worker.config import Pauses, WorkerConfig

_MAX_RECOUNTS = 2


@dataclass(frozen=True)
class Resources:
    num_workers: WorkerCount | None
    threads_per_worker: int | None
    max_retries: int
    session_config: bytes
    compress_gradients: bool = False


@dataclass(frozen=True)
class FitOptions:
    """What one ``optimize()`` asks for."""

    end_trigger: Trigger
    checkpoint_trigger: Trigger
    log_triggers: Mapping[str, Trigger]
    clipping: Clipping
    pauses: Pauses | None = None


@dataclass(eq=False)
class Trainer:
    model: ModelSpec
    train_step: TrainStep
    dataset: DistributedDataset
    batch_sizes: BatchSizes
    resources: Resources
    store: CheckpointStore | None
    variable_store: VariableStore
    state: TrainingState
    #: Entered once the weights are read. Within it, only callbacks touch the model.
    while_training: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def metrics(self) -> Metrics:
        return self.model.evaluation.metrics

    def train(
        self, fit_options: FitOptions, callbacks: CallbackList, interrupts: Interrupts
    ) -> None:
        """Train. Even after an error, ``variable_store`` and ``state`` hold the latest snapshot."""
        self._snapshots = snapshots = Snapshots(self, callbacks, interrupts)
        self._callbacks, self._interrupts = callbacks, interrupts
        self._diverged: Diverged | None = None
        self._resize: Resize | None = None  # until the new workers have taken a step
        self.has_restored_best = False
        if self.store is not None:
            self.store.prepare()
            preprocessing = Preprocessing(self.model, self.variable_store)
            self.state = replace(
                self.state,
                preprocessing=preprocessing.read(),
                id_rules=preprocessing.id_rules(self.dataset),
                slot_names=slot_names(self.variable_store),
            )
        try:
            with self.while_training():
                self._launch_until_done(fit_options)
            if not interrupts.received:
                self._finish(fit_options)
        except DiskError:
            self.dataset.release()  # so that the records leave the disk
            raise
        finally:
            snapshots.close()

    def watch_for_best(self, end_trigger: Trigger) -> None:
        """Let early stopping count from here, unless the state has the best weights so far."""
        stopper, state = find_early_stopping(end_trigger), self.state
        if stopper is not None and stopper.best_step(state.position) != state.best_step:
            self.state = state.at_new_call()

    def has_other_records(self) -> bool:
        """Whether the counters come from a checkpoint of other records than the dataset's."""
        state, records = self.state, self.dataset.splits[Split.TRAINING]
        if state.fingerprint is not None:
            return state.fingerprint != records.fingerprint()
        return state.batching is not None and state.batching[0] != records.count()

    def _launch_until_done(self, fit_options: FitOptions) -> None:
        interrupts = self._interrupts
        retries = recounts = 0
        search: SlotSearch | None = None
        resize: Resize | None = None
        lost_at = self.state.position.steps
        while not interrupts.received and not fit_options.end_trigger.fires(self.state.position):
            if self._callbacks.stop_training:
                return None
            try:
                with interrupts.at_once():
                    search = search or self._slot_search()
                    planned, resize = resize.workers if resize else None, None
                    launch = self._prepare(fit_options, search, planned)
                if (resize := launch.run()) is None:
                    return None
                self._resize = resize
            except SlotShortage as shortage:
                assert search is not None
                with interrupts.at_once():
                    search.give_way(shortage, launch.workers)
            except WorkerError as failure:
                text = f"{failure.error}{self._explain(failure.detail)}"
                if self._diverged and self._callbacks.stop_training:  # as by TerminateOnNaN
                    return warn(text)
                raise type(failure.error)(text) from None
            except StaleRecords:
                recounts += 1
                # A record's place decides its split, so new places would mix the two splits.
                has_holdout = any(split.source.origin for split in self.dataset.splits.values())
                if recounts > _MAX_RECOUNTS or (has_holdout and self.state.position.steps):
                    raise DataError(
                        "the RDD gives other records or another order each time it is computed, "
                        "and Spark has lost some; save it, and train from the saved copy"
                    ) from None
                warn("Spark computed lost records again and got different ones; counting anew")
                self.dataset.forget_counts()
                self.state = replace(self.state, batching=None)  # the order may differ too
            except WorkerLost as loss:
                # Only a later snapshot is progress, so a failure that recurs at one step ends.
                steps = self.state.position.steps
                retries, lost_at = 1 if steps > lost_at else retries + 1, steps
                if retries > self.resources.max_retries:
                    self._snapshots.save()
                    raise ClusterError(
                        f"{loss}\nGave up (max_retries={self.resources.max_retries}); the session "
                        f"has the weights of step {steps}, and optimize() goes on from there"
                    ) from None
                cause, newline, stack = str(loss).partition("\n")
                logger.warning(
                    "%s; relaunching from step %d (retry %d of %d)%s",
                    *(cause, steps, retries, self.resources.max_retries, newline + stack),
                )

    def _explain(self, detail: str) -> str:
        """What the driver can add to a worker's error."""
        if self._diverged is None:
            names = self.dataset.schema.names
            columns = {t.op.name: names[n % len(names)] for n, t in self.model.inputs.items()}
            graph = self.model.graph
            return failed_ops.explain(graph, detail, columns) + line_of_failed_op(graph, detail)
        cause = "; lower the learning rate, or clip the gradients"
        if self._diverged.inputs:
            with self._interrupts.at_once():
                cause = f": {describe_non_finite(self.dataset, self._diverged.inputs)}"
        steps = self.state.position.steps
        return f"{cause}. The session has the last finite weights, those of step {steps}"

    def _slot_search(self) -> SlotSearch:
        batch_size = self.dataset.config.batch_size
        default = WorkerCount(1, default_workers(batch_size, batch_size), is_given=False)
        return SlotSearch(self.dataset.backend, self.resources.num_workers or default)

    def _prepare(
        self,
        fit_options: FitOptions,
        search: SlotSearch,
        planned_workers: int | None,
    ) -> Coordinator:
        dataset, resources = self.dataset, self.resources
        workers = planned_workers or search.find()
        records = dataset.count(Split.TRAINING)
        if resources.num_workers is None:
            workers = default_workers(workers, min(records, dataset.config.batch_size))
        seed = self.state.seed
        order_seed = seed if dataset.config.shuffle else None
        training = dataset.epoch_plan(Split.TRAINING, workers, order_seed)
        plans = {Split.TRAINING: training}
        if self.metrics:
            plans[Split.VALIDATION] = dataset.epoch_plan(Split.VALIDATION, workers, None)
        samplers = {split: plan.sampler for split, plan in plans.items()}
        self._adopt_batching(training)
        self._record_optimizer_starts()
        self.train_step = self.train_step.with_starts(self.state.position.optimizer_starts)
        settings = dataset.backend.settings()
        threads = resources.threads_per_worker or settings.task_cpus
        logger.info(
            f"training on {workers} worker{'s' * (workers > 1)} with {threads} "
            f"thread{'s' * (threads > 1)} each: {records:,} records in batches of "
            f"{dataset.config.batch_size}"
        )
        position = self.state.position
        last_step = fit_options.end_trigger.last_step(position, training.steps)
        self._callbacks.call("on_launch", last_step)
        ends_epoch = last_step >= position.steps - position.epoch_steps + training.steps
        step_spec = self.train_step.spec_for(workers)
        if tables := step_spec.split.weights:
            names = ", ".join(each.name for each in tables)
            logger.info("each worker holds its own rows of %s", textwrap.shorten(names, 200))
        rows = self._snapshots.begin_launch(step_spec, may_use_disk=not settings.encrypts_disks)
        config = WorkerConfig(
            step_spec=step_spec,
            schema=dataset.schema,
            samplers=samplers,
            padded_sizes={
                s: self.batch_sizes.for_launch(self.train_step, s, own.sizes, ends_epoch)
                for s, own in plans.items()
            },
            methods=self.train_step.methods,
            clipping=fit_options.clipping,
            metrics=self.metrics,
            position=position,
            end_trigger=fit_options.end_trigger,
            checkpoint_trigger=fit_options.checkpoint_trigger,
            saves_checkpoints=self.store is not None,
            log_triggers=fit_options.log_triggers,
            seed=seed,
            threads=threads,
            session_config=resources.session_config,
            compress_gradients=resources.compress_gradients,
            transforms=dataset.transforms(),
            epoch_plans=plans,
            pauses=fit_options.pauses,
        )
        shards = dataset.shard(samplers)

        def state(is_one_host: bool) -> InitialState:
            return self._initial_state(workers, settings.overlaps and not is_one_host)

        self._workers = workers
        return Coordinator(
            shards,
            search,
            config,
            state,
            self._on_report,
            rows.answer,
            lambda: self._interrupts.received,
        )

    def _adopt_batching(self, plan: EpochPlan) -> None:
        sampler = plan.sampler
        buckets = sampler.counts if isinstance(sampler, BucketBatchSampler) else ()
        batching = (sampler.records, sampler.batch_size, sampler.seed is not None, *buckets)
        batching += plan.signature
        position = self.state.position
        if position.epoch_steps and (self.state.batching != batching or self.has_other_records()):
            warn(
                "the records, batch size, bucketing or shuffling changed in the middle of "
                f"epoch {position.epochs + 1}, so that epoch starts again"
            )
            self.state = self.state.at(epoch_steps=0, epoch_loss_sum=0.0)
        fingerprint = self.dataset.splits[Split.TRAINING].fingerprint()
        self.state = replace(self.state, batching=batching, fingerprint=fingerprint)

    def _record_optimizer_starts(self) -> None:
        """Record this step as the start of each optimizer slot that the driver has no value for."""
        position, starts = self.state.position, dict[str, int]()
        for slot in self.train_step.step_spec.stored:
            if slot.slot_of is None:
                continue
            if slot.name in self.state.optimizer:
                starts.setdefault(slot.slot_of, position.optimizer_starts.get(slot.slot_of, 0))
            else:
                starts[slot.slot_of] = position.steps
        self.state = self.state.at(optimizer_starts={n: step for n, step in starts.items() if step})

    def _initial_state(self, workers: int, overlaps: bool) -> InitialState:
        feeds = {}
        for table in self.train_step.step_spec.tables:
            feeds[table.keys], feeds[table.values] = self.variable_store.table(table.name)
        stored = self.train_step.spec_for(workers).stored
        values = {each.name: self._snapshots.value_of(each.name) for each in stored}
        return InitialState(
            *self.train_step.for_launch(workers, overlaps),
            values={name: value for name, value in values.items() if value is not None},
            feeds=feeds,
            training_constants=self.train_step.constants,
            validation_constants={t.name: value for t, value in self.model.eval_feeds.items()},
        )

    def _on_report(self, message: Report) -> Resume | None:
        if self._resize is not None:
            self._resize.log(self._workers, self.state.position.steps)
            self._resize = None
        if not isinstance(message, Snapshot):
            self._diverged = message if isinstance(message, Diverged) else self._diverged
            self._callbacks.on_report(message)
            return None
        return self._snapshots.answer(message)

    def _finish(self, fit_options: FitOptions) -> None:
        self._snapshots.save()
        state, stopper = self.state, find_early_stopping(fit_options.end_trigger)
        if state.best and stopper and stopper.best_step(state.position) == state.best_step:
            self._snapshots.restore_best()
            self.has_restored_best = True
        self.state = state.at_new_call()
