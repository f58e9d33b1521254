"""The workers' shards of a dataset, and the tasks that start a worker on each."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tfspark.data.bucket_sampler import Sampler
from tfspark.data.schema import Split
from tfspark.spark import cleaner
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.supervisor import ShardPlan, supervise, supervise_kept
from tfspark.worker.main import LaunchConfig
from tfspark.worker.shard_keeper import Keepers

_LEAST_KEPT_BYTES = 8 << 20  # fewer are written again sooner than their keepers start


class Shards:
    """A partition of chunks for each worker. Its shuffle files last as long as this object.

    Args:
        size: The bytes of the records.
        earlier: The shards of the same dataset that these replace.
    """

    def __init__(
        self,
        backend: Backend,
        samplers: Mapping[Split, Sampler],
        partitions: Partitions,
        size: int,
        earlier: Shards | None,
    ) -> None:
        self.samplers, self.partitions, self._backend = samplers, partitions, backend
        # A speculative copy of a task would find no shard, and so end, and Spark would then kill
        # the task itself.
        speculates = backend.conf().get("spark.speculation", "").lower() == "true"
        self._keeps = size >= _LEAST_KEPT_BYTES and not speculates
        self._keepers: Keepers | None = earlier._keepers if earlier else None
        #: Whether the next launch looks for shards that an earlier one has left on the executors.
        self.are_kept = False

    @property
    def workers(self) -> int:
        return self.samplers[Split.TRAINING].workers

    def tasks(self, launch: LaunchConfig) -> Partitions:
        """Returns a launch's tasks. If ``are_kept``, one that finds no shard ends at once."""
        if self.are_kept and self._keepers is not None:
            return self._backend.tasks(self.workers, partial(supervise_kept, launch, self._keepers))
        outdated, self._keepers = self._keepers, Keepers(self.workers) if self._keeps else None
        if self._keepers is not None:
            cleaner.when_collected(self, self._keepers.drop)
        plan = ShardPlan(dict(self.samplers.items()), self._keepers, outdated)
        chunks = self._backend.without_locality(self.partitions)
        return chunks.mapPartitionsWithIndex(partial(supervise, launch, plan))

    def drop_kept(self) -> None:
        """Frees the shards on this host. Those on other hosts go once they have been idle."""
        self.are_kept = False
        if self._keepers is not None:
            self._keepers.drop()

    def note_written(self) -> None:
        self.are_kept = self._keepers is not None
