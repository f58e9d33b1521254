"""The Spark side of a ``TFDataset``: its splits, their samplers and the workers' shards."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import partial

from tfspark.data.bucket_sampler import Sampler
from tfspark.data.epochs import EpochPlan, Mixture, Passes
from tfspark.data.processor import Processor, TracedMaps
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Schema, Split
from tfspark.errors import ClusterError, DataError
from tfspark.spark import background, capacity, cleaner, slots
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.cached_split import CachedSplit
from tfspark.spark.core import RDD
from tfspark.spark.holdout import Division, Holdout, Share, random_holdout
from tfspark.spark.shards import Shards
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.worker_process import warm_up


class DistributedDataset:
    """What training and scoring use of a dataset. ``tfspark.dataset.distributed`` returns it.

    ``schema`` describes what the model gets, after any transform.
    """

    def __init__(
        self, schema: Schema, splits: Mapping[Split, CachedSplit], config: DatasetConfig
    ) -> None:
        self.schema, self.splits, self.config = schema, splits, config
        self._bucketing = config.bucketing(schema)
        self._sharded: Shards | None = None
        self._is_recounted = False
        self._held_out: tuple[object, DistributedDataset] | None = None  # the latest, to reuse
        self._with_doubles: dict[frozenset[str], DistributedDataset] = {}

    def with_doubles(self, names: Iterable[str] | None = None) -> DistributedDataset:
        """Returns the same records with these narrowed inputs, by default all, as float64."""
        narrowed = frozenset(spec.name for spec in self.schema.specs if spec.is_narrowed)
        wide = narrowed if names is None else narrowed.intersection(names)
        if not wide:
            return self
        if wide not in self._with_doubles:
            schema = self.schema.with_doubles(wide)
            splits = {
                name: split.read_as(schema) if split.function is None else split
                for name, split in self.splits.items()
            }
            self._with_doubles[wide] = DistributedDataset(schema, splits, self.config)
        return self._with_doubles[wide]

    @property
    def backend(self) -> Backend:
        return self.splits[Split.TRAINING].source.backend

    def records(self, split: Split) -> RDD:
        """Returns the split's records, before any transform."""
        cached = self.splits[split]
        if not isinstance(cached.rdd, RDD):
            raise ClusterError(
                "Spark Connect has no RDDs; keep the DataFrame that you give to "
                "TFDataset.from_dataframe, and use that"
            )
        return cached.rdd

    def fixed_rows(self) -> int | None:
        """Returns the size of the batch axis under ``hard_code_batch_size``, and otherwise None."""
        if not self.config.hard_code_batch_size:
            return None
        if self.config.batch_per_thread > 0:
            return self.config.batch_per_thread
        return max(1, self.config.batch_size // slots.count_slots(self.backend))

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Reads the records, and has the executors import TensorFlow, from now on.

        An error within the context stops the reading. A bad record is raised when it is counted.
        """
        backend, training = self.backend, self.splits[Split.TRAINING]
        if not backend.reads_ahead or backend.is_stopped():
            yield
            return
        backend.prepare()
        if backend.counted_slots is None:  # no scout has been on the executors yet
            is_fixed = not (backend.is_local or capacity.is_dynamic(backend))
            count = (is_fixed and capacity.most_slots(backend)) or 1
            background.start(backend.tasks(count, lambda _: warm_up()), "starting Python")
        training.read_ahead()
        try:
            yield
        except BaseException:
            training.stop_reading()
            raise

    def count(self, split: Split) -> int:
        """Returns the number of records. An empty split raises ``DataError``."""
        return self.splits[split].require_records()

    def sampler(self, split: Split, workers: int, seed: int | None) -> Sampler:
        """Returns the split's batch order. Without a seed, it is the order of the source."""
        batch_size = self.config.batch_size_of(split)
        return self.splits[split].sampler(batch_size, workers, seed, self._bucketing, self.schema)

    def epoch_plan(self, split: Split, workers: int, seed: int | None) -> EpochPlan:
        """Returns which batches make up an epoch. Its ``sampler`` deals the records out."""
        options, records = self.config.epochs[split], self.count(split)
        batch_size = self.config.batch_size_of(split)
        if options.is_shuffled and split == Split.VALIDATION:
            seed = self.config.seed
        if options.weights:
            counts = Counter[int]()
            for stats in self.splits[split].segments():
                counts[stats.key[0]] += stats.records
            table = BatchSampler(records, batch_size, workers)
            return Mixture(table, tuple(counts.values()), options, seed)
        if options.repeats == "records" and records % batch_size and self._bucketing is None:
            return Mixture(BatchSampler(records, batch_size, workers), (records,), options, seed)
        if options.drops_remainder and records < batch_size:
            raise DataError(
                f"the {records} {split} records fill no batch of {batch_size}, and the pipeline "
                "drops a short one; leave out drop_remainder"
            )
        if options.keeps_batches:
            return Passes(self.sampler(split, workers, None), options, seed)
        return Passes(self.sampler(split, workers, seed), options)

    def transforms(self) -> dict[Split, Processor]:
        found = {name: split.transform() for name, split in self.splits.items()}
        return {name: transform for name, transform in found.items() if transform is not None}

    def with_holdout(
        self, fraction: float, holdout: Holdout = random_holdout
    ) -> DistributedDataset:
        """Returns the same records, with this fraction of them held out for validation."""
        if Split.VALIDATION in self.splits:
            raise ValueError("the dataset has a val_rdd already; leave out that or val_split")
        maps = self.config.transforms.get(Split.VALIDATION)
        if isinstance(maps, TracedMaps) and maps.is_random:
            raise ValueError(
                "the pipeline has a random map, so records held out of it would be augmented too; "
                "give validation a pipeline of its own"
            )
        asked = fraction, holdout, dict(vars(self.config))
        if self._held_out is None or self._held_out[0] != asked:
            division = Division(self.splits[Split.TRAINING], holdout, fraction)
            functions = self.config.transforms
            splits = {name: Share(name, division, functions.get(name)) for name in Split}
            self._held_out = asked, DistributedDataset(self.schema, splits, copy(self.config))
            self._sharded = None  # the records are to lie in one set of shards
        return self._held_out[1]

    def shard(self, samplers: Mapping[Split, Sampler]) -> Shards:
        """Deals the records out to the workers. An RDD's shuffle is reused next time."""
        shards = self._sharded
        if shards is None or shards.samplers != samplers or self._is_recounted:
            self._is_recounted, self._held_out = False, None
            splits = [self.splits[split] for split in samplers]
            sharded = list(map(CachedSplit.sharded, splits, samplers.values()))
            chunks = sharded[0] if len(sharded) == 1 else self.backend.union(sharded)
            dealt = chunks.partitionBy(samplers[Split.TRAINING].workers, int)
            size = sum(each.nbytes for each in self.splits[Split.TRAINING].segments())
            self._sharded = shards = Shards(self.backend, samplers, dealt, size, shards)
            cleaner.when_collected(shards, partial(_delete_shuffle, self.backend, dealt, splits))
        return shards

    def release(self) -> None:
        """Delete the cached records from the executors' disks."""
        if self._sharded is not None:
            splits = [self.splits[split] for split in self._sharded.samplers]
            self._sharded.drop_kept()
            _delete_shuffle(self.backend, self._sharded.partitions, splits)
        held_out = [self._held_out[1]] if self._held_out else []
        self._sharded = self._held_out = None
        for other in [*held_out, *self._with_doubles.values()]:
            other.release()
        for split in self.splits.values():
            split.release()

    def forget_counts(self) -> None:
        """Count the records again on next use, because Spark recomputed a partition."""
        self._is_recounted = True
        for split in self.splits.values():
            split.forget_count()


def _delete_shuffle(backend: Backend, shards: Partitions, splits: Iterable[CachedSplit]) -> None:
    # Spark deletes every shuffle back to a cache. Without ours, the user's own would go too.
    if not backend.is_stopped() and all(split.is_cached for split in splits):
        backend.delete_shuffle(shards)
