"""The front end for training a Keras model, which may change between ``optimize()`` calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import EvalSpec, ModelSpec
from tfspark.data.schema import Split
from tfspark.errors import TrainingError
from tfspark.frontends.constraints import with_traced_constraints
from tfspark.frontends.keras import optimizers, preprocessing
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.converter import KerasConverter, Workers
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.frontends.keras.stateful import has_stateful_rnn
from tfspark.frontends.keras.unadapted_layers import warn_if_unadapted
from tfspark.graph.garbage_collection import rare_collections
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.slots import WorkerCount

_ONE_WORKER = WorkerCount(1, 1)

T = TypeVar("T")


class KerasTraining:
    """``own_optimizer`` is False if an optim method takes the place of the model's optimizer."""

    #: The latest trace of the model, made by ``trace``.
    converter: KerasConverter

    def __init__(
        self,
        model: Any,
        records: DistributedDataset,
        *,
        num_workers: WorkerCount | None,
        own_optimizer: bool,
        metrics: Any,
        sample_weight: str | None,
        class_weight: Mapping[int, float] | None,
    ) -> None:
        self._own_optimizer = own_optimizer
        self._metrics, self._class_weight = metrics, class_weight
        self._validates = Split.VALIDATION in records.splits
        # A model that was built in graph mode must be traced under its own graph.
        graph = None if tf.executing_eagerly() else tf.get_default_graph()
        self._scope = contextlib.nullcontext if graph is None else graph.as_default
        is_stateful = has_stateful_rnn(adapter_for(model))
        #: The worker count to train with. A stateful RNN has the whole batch's size built in.
        self.num_workers = _ONE_WORKER if is_stateful and num_workers is None else num_workers
        rows = records.config.batch_size if is_stateful else records.fixed_rows()
        self._frontend = KerasFrontend(model, sample_weight, rows)
        #: The records to train on.
        self.records = records.with_doubles(self._frontend.doubles(records.schema))

    @rare_collections()
    def trace(self, compile_spec: Callable[[ModelSpec], T]) -> T:
        """Trace the model as it is now, and compile it. A trace that fails does not count."""
        with self._scope():
            self._check_step()
            converter, model = self._build(self._training)
            if not self._own_optimizer:
                model = with_traced_constraints(model, converter.graph_builder)
            compiled = compile_spec(model)
            signature = converter.signature(self._validates)
            self.converter, self._signature = converter, signature
        return compiled

    def has_changed(self) -> bool:
        """Whether the latest trace is out of date."""
        with self._scope():
            self._frontend.adapter = adapter_for(self._frontend.adapter.model)
            now = self._build(lambda each: each.signature(self._validates))
            return not now.matches(self._signature)

    def export_spec(self) -> ModelSpec:
        return self._frontend.export(self.records.schema)

    def check(self) -> None:
        """Check what the user may still correct between ``from_keras`` and ``optimize``."""
        warn_if_unadapted(self._frontend.adapter)
        if layer := self._frontend.adapter.changed_flag():
            raise TrainingError(
                f"the trainable flag of {layer!r} changed after compile, and tf-keras's fit would "
                "ignore that; compile the model again"
            )

    def finish(self) -> None:
        adapter = self._frontend.adapter
        if self._own_optimizer:
            optimizers.finalize(adapter.optimizer, adapter.model.trainable_weights)

    def _check_step(self) -> None:
        owner = preprocessing.overrides_step(self._frontend.adapter, "fit")
        cause = f"{owner} overrides train_step"
        if owner and not self._own_optimizer:
            raise ValueError(
                f"{cause}, so its step applies the gradients itself; leave optimizer= out, and "
                "give the model a Keras optimizer"
            )
        if owner and self.records.fixed_rows():
            raise ValueError(
                f"{cause}, so the step needs whole batches; leave hard_code_batch_size out"
            )

    def _training(self, converter: KerasConverter) -> tuple[KerasConverter, ModelSpec]:
        evaluation = EvalSpec()
        if self._metrics or self._validates:
            evaluation = converter.evaluation(self._metrics, prefix="val_")
        return converter, converter.training(evaluation, self._class_weight, self._own_optimizer)

    def _build(self, make: Callable[[KerasConverter], T]) -> T:
        records = self.records
        gpus = records.backend.conf().get("spark.task.resource.gpu.amount", "0")
        workers = Workers(have_gpus=float(gpus) > 0)
        return self._frontend.build(make, records.schema, records.config.batch_size, workers)
