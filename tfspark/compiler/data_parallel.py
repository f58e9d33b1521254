"""Decides how a step runs on several workers: averaged as it is, or partitioned."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.loss_reduction import Batching, Reductions, Weight, constant_specs
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.partitioner.partition import CollectiveInfo, Results, partition
from tfspark.compiler.partitioner.spec import PartitionSpec
from tfspark.compiler.row_gradients import before_unique
from tfspark.errors import TrainingError
from tfspark.graph.random_seeds import generator_states
from tfspark.graph.source_map import line_of_node, where
from tfspark.log import partitioner_logger, warn

#: The codes of this module's findings, which ``ignore=`` takes beside the shape checker's.
SUMMED_LOSS, REPEATED_STEP = CODES = "summed-loss", "repeated-step"


class Averaged(NamedTuple):
    weight: Weight | None  # of each worker's loss; None for its rows
    divisors: Mapping[str, str]  # for ``GlobalCounts``
    same_ids: Collection[str]  # the variables whose sparse gradients have the same rows everywhere
    needs_sync: bool  # the loss is a mean, but its batch norm rules averaging out


@dataclass(frozen=True)
class DataParallel:
    """``is_single`` says that the step will run on one worker only."""

    batching: Batching
    is_single: bool = False
    sync_batch_norm: bool = True
    ignore: Collection[str] = ()

    def averaged(self, model: ModelSpec) -> Averaged | None:
        """How to average the workers' results, or None if that would not be right."""
        if model.fused is not None:
            return None
        roots = [model.loss, *model.objectives, *model.updates]
        sums = [] if model.metric_state is None else [model.metric_state.fetch]
        # Keras's optimizers square each row of a sparse gradient, so no row may come in parts.
        gradients = (model.gradients or {}) if model.apply_ops else {}
        ids = {name: g.indices for name, g in gradients.items() if isinstance(g, tf.IndexedSlices)}
        # Rows that were made distinct are summed again after the exchange.
        ids = {name: before_unique(each) for name, each in ids.items()}
        found = Reductions(model, [*roots, *sums, *ids.values()], self.batching, is_training=True)
        weight = found.mean(model.loss)
        for tensor in model.objectives:
            found.objective(tensor)
        for tensor in sums:
            found.sum(tensor)
        same_ids = [name for name in ids if found.are_same_ids(ids[name])]
        found.note_custom_gradients()
        needs_sync = self.sync_batch_norm and found.has_batch_norm
        if found.is_built_in and self.batching.rows != self.batching.size:
            if needs_sync:
                raise self._share_built_in("batch norm", None, "sync_batch_norm=False")
            self.require_mean("the loss", found.obstacle)
        elif found.obstacle is not None:
            partitioner_logger.debug(
                "the step is no plain mean over records, because of %s%s",
                *(found.obstacle.type, where(found.obstacle)),
            )
            return None
        is_right = found.is_built_in or not _has_counter(model)
        return Averaged(weight, found.divisors, same_ids, needs_sync) if is_right else None

    def partition(
        self, model: ModelSpec, graph_def: tf.GraphDef, results: Results
    ) -> PartitionSpec:
        """Add the partitioned step to ``graph_def``, and tell the user what it costs."""
        inputs, constants = self.batching.input_specs(model), constant_specs(model.train_feeds)
        found = partition(graph_def, inputs, constants, results, self.batching.size)
        if partitioner_logger.isEnabledFor(logging.DEBUG):
            for collective in found.collectives:
                partitioner_logger.debug("%s", _described(model, collective))
        gathers = [each for each in found.collectives if each.kind == "all-gather"]
        if found.repeated > 0.5 and gathers and REPEATED_STEP not in self.ignore:
            warn(
                f"warning[{REPEATED_STEP}]: every worker repeats {found.repeated:.0%} of the step "
                "for the whole batch, so more workers will not be faster; the result is still that "
                f"of one process. It begins with the {_described(model, gathers[0])}\n"
                "  help: mix records only near the loss, and outside loops and branches; read the "
                "batch size with tf.shape"
            )
        return found.spec

    def require_mean(self, figure: str, obstacle: tf.Operation | None) -> None:
        """Refuse a figure that mixes records, in a graph that takes only a part of the batch."""
        if obstacle is not None and SUMMED_LOSS not in self.ignore:
            raise self._share_built_in(figure, obstacle, f"ignore=[{SUMMED_LOSS!r}]")

    def _share_built_in(self, what: str, op: tf.Operation | None, opt_out: str) -> TrainingError:
        rows, size = self.batching.rows, self.batching.size
        return TrainingError(
            f"{what} needs all {size} records of a batch at once, but the graph has {rows} rows "
            "built in; leave the batch size open, and read it with tf.shape. To compute each "
            f"{rows} rows apart and average the results, pass {opt_out}"
            + ("" if op is None else where(op))
        )


def _has_counter(model: ModelSpec) -> bool:
    """Integers are not averaged, so a worker that gets no rows would miss a change to one."""
    integers = {name for name in model.written if not model.variables[name].dtype.is_floating}
    return bool(integers - model.seeds - generator_states(model.graph, integers))


def _described(model: ModelSpec, collective: CollectiveInfo) -> str:
    shape = ", ".join("?" if size is None else str(size) for size in collective.shape)
    line = line_of_node(model.graph, collective.node)
    return f"{collective.kind} of {collective.node!r}, shape [{shape}]{line}"
