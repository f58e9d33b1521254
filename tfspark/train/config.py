"""The settings that all of ``TFOptimizer``'s constructors share, and the ``Trainer`` they make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfspark.arguments import check_float, check_int
from tfspark.compiler.batch_sizes import BatchSizes
from tfspark.compiler.data_parallel import CODES, REPEATED_STEP, DataParallel
from tfspark.compiler.loss_reduction import Batching
from tfspark.compiler.model_spec import EvalSpec, ModelSpec
from tfspark.compiler.train_step import compile_train_step
from tfspark.compiler.whole_step import Methods
from tfspark.data.schema import Split
from tfspark.dataset import TFDataset, distributed
from tfspark.graph.garbage_collection import rare_collections
from tfspark.log import warn
from tfspark.optim.clipping import Clipping
from tfspark.optim.methods import OptimMethod
from tfspark.spark import slots
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.train.checkpoints import CheckpointStore
from tfspark.train.options import Options, with_defaults
from tfspark.train.state import TrainingState
from tfspark.train.trainer import Resources, Trainer


@dataclass(frozen=True)
class TrainerConfig:
    resources: Resources
    store: CheckpointStore | None
    clipping: Clipping
    val_split: float
    ignore: tuple[str, ...]
    progress: bool
    sync_batch_norm: bool

    @classmethod
    def of(cls, given: Options) -> TrainerConfig:
        """Check the options."""
        options = with_defaults(given)
        if (compression := options["gradient_compression"]) not in (None, "bfloat16"):
            raise ValueError(
                f"gradient_compression must be None or 'bfloat16', not {compression!r}"
            )
        if (threads := options["threads_per_worker"]) is not None:
            threads = check_int("threads_per_worker", threads, least=1)
        session, folder, ignore = options["session_config"], options["model_dir"], options["ignore"]
        return cls(
            resources=Resources(
                _worker_count(options["num_workers"]),
                threads,
                check_int("max_retries", options["max_retries"]),
                b"" if session is None else session.SerializeToString(),
                compress_gradients=compression is not None,
            ),
            store=None if folder is None else CheckpointStore(folder),
            clipping=Clipping.of(options["clip_value"], options["clip_norm"]),
            val_split=check_float("val_split", options["val_split"], least=0, below=1),
            ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
            progress=options["progress"],
            sync_batch_norm=options["sync_batch_norm"],
        )

    def records(self, dataset: TFDataset) -> DistributedDataset:
        if not isinstance(dataset, TFDataset):
            raise TypeError(f"dataset must be a TFDataset, not a {type(dataset).__name__}")
        if dataset.batch_size < 0:
            raise ValueError("training needs a dataset with batch_size=, not batch_per_thread=")
        records = distributed(dataset)
        return records.with_holdout(self.val_split) if self.val_split else records

    @rare_collections()
    def trainer(
        self, model: ModelSpec, methods: Methods | None, records: DistributedDataset
    ) -> Trainer:
        """Check and compile the model. ``methods`` is None if the graph has its own optimizer."""
        if model.evaluation.metrics and Split.VALIDATION not in records.splits:
            warn("nothing will be validated, because the dataset has no val_rdd or the like")
            model = replace(model, evaluation=EvalSpec())
        workers = self.resources.num_workers.most if self.resources.num_workers else None
        batch_sizes = BatchSizes(
            model,
            records.config.batch_size,
            workers,
            workers or slots.estimate_slots(records.backend),
        )
        batch_sizes.preflight([code for code in self.ignore if code not in CODES])
        resources = self.resources
        if batch_sizes.is_indivisible:
            if batch_sizes.workers > 1 and REPEATED_STEP not in self.ignore:
                warn(
                    f"warning[{REPEATED_STEP}]: the model has the whole batch's size built in, so "
                    "one worker trains it; to use more, read the batch size with tf.shape"
                )
            workers, resources = 1, replace(resources, num_workers=slots.WorkerCount(1, 1))
        weights = model.open_store()
        batching = Batching(records.schema, records.config.batch_size, batch_sizes.full_sizes[0])
        parallel = DataParallel(
            batching,
            workers == 1,
            self.sync_batch_norm,
            self.ignore,
            batch_sizes.is_open,
            batch_sizes.takes_one_row,
        )
        with records.reading_ahead():
            train_step = compile_train_step(model, methods, parallel)
        state = TrainingState(records.config.seed)
        return Trainer(
            model, train_step, records, batch_sizes, resources, self.store, weights, state
        )


def _worker_count(given: Any) -> slots.WorkerCount | None:
    if given is None:
        return None
    pair = given if isinstance(given, tuple | list) else (given, given)
    counts = [check_int("num_workers", each, least=1) for each in pair]
    if len(counts) != 2 or counts[0] > counts[1]:
        raise ValueError(f"num_workers must be a number or (least, most), not {given!r}")
    return slots.WorkerCount(counts[0], counts[1])


def check_methods(optim_method: Any) -> Methods:
    each = optim_method.values() if isinstance(optim_method, Mapping) else [optim_method]
    for method in each or [optim_method]:
        if not isinstance(method, OptimMethod):
            raise TypeError(
                "optim_method must be one of tfspark's, such as Adam(1e-3), or a dict of them by "
                f"variable prefix, not {method!r}"
            )
    return optim_method
