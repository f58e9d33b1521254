"""The settings of one training run, which every worker gets from the driver."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tfspark.compiler.step_spec import StepSpec
from tfspark.data.bucket_sampler import Sampler
from tfspark.data.epochs import EpochPlan, Passes
from tfspark.data.processor import Processor
from tfspark.data.schema import Schema, Split
from tfspark.data.shard_files import Shard
from tfspark.data.transform import POSITION
from tfspark.metrics.methods import Metrics
from tfspark.optim.clipping import Clipping
from tfspark.training_progress import TrainingProgress
from tfspark.triggers import Trigger

if TYPE_CHECKING:
    from tfspark.optim.methods import OptimMethod


@dataclass(frozen=True)
class Pauses:
    """When the workers wait for the driver's callbacks, besides the end of each epoch."""

    each_step: bool
    before_validation: bool
    batch_logs: bool  # whether each step is reported with the epoch's metrics so far
    profiled: range = range(0)  # the steps that a callback wants worker 0 to profile


@dataclass(frozen=True)
class WorkerConfig:
    """It is sent with the Spark task. The graph and weights follow in an ``InitialState``."""

    step_spec: StepSpec
    schema: Schema  # of what the graph is fed
    samplers: Mapping[Split, Sampler]
    padded_sizes: Mapping[Split, Mapping[int, int]]  # see ``data.padding``
    methods: tuple[OptimMethod, ...]
    clipping: Clipping
    metrics: Metrics
    position: TrainingProgress
    end_trigger: Trigger
    checkpoint_trigger: Trigger
    saves_checkpoints: bool
    log_triggers: Mapping[str, Trigger]  # by the training summary's tag
    seed: int
    threads: int
    session_config: bytes
    compress_gradients: bool = False
    transforms: Mapping[Split, Processor] = field(default_factory=dict)
    epoch_plans: Mapping[Split, EpochPlan] = field(default_factory=dict)
    pauses: Pauses | None = None
    gpus: str = ""  # those that Spark gave this worker's task; the worker fills it in

    def epoch_plan(self, split: Split) -> EpochPlan:
        return self.epoch_plans.get(split) or Passes(self.samplers[split])

    def open_shards(self, folder: Path, rank: int, key: bytes = b"") -> dict[Split, Shard]:
        shards = {}
        for split, sampler in self.samplers.items():
            transform = self.transforms.get(split)
            specs = self.schema.specs if transform is None else [*transform.stored.specs, POSITION]
            shards[split] = Shard(folder, split, specs, sampler, rank, key)
        return shards
