"""Decides how several workers compute the step that one process would."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfspark.compiler.loss_reduction import Batching, Reductions, Weight
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.partitioner.partition import CollectiveInfo, Partition
from tfspark.errors import TrainingError
from tfspark.graph.op_types import is_write
from tfspark.graph.source_map import STEP_SCOPE, line_of_node, where
from tfspark.graph.traversal import descendants, increment_of
from tfspark.log import partitioner_logger, warn

#: The codes of this module's findings, which ``ignore=`` takes beside the shape checker's.
SUMMED_LOSS, REPEATED_STEP = CODES = "summed-loss", "repeated-step"


class Parts(NamedTuple):
    """How the runs on the parts of a batch are averaged."""

    weight: Weight | None  # of each run's loss; None for its rows
    divisors: Mapping[str, str]  # for ``GlobalCounts``


@dataclass(frozen=True)
class DataParallel:
    """``is_single`` says that the step will run on one worker only."""

    batching: Batching
    is_single: bool = False
    sync_batch_norm: bool = True
    ignore: Collection[str] = ()
    is_open: bool = True  # as in ``BatchSizes``
    takes_one_row: bool = True

    def parts(self, model: ModelSpec) -> Parts | None:
        """None unless the graph has its rows built in, and so can only run on parts of a batch."""
        if self.is_open or model.loss is None:
            return None
        found, weight = self._reductions(model)
        needs_sync = self.sync_batch_norm and found.has_batch_norm
        if not found.is_built_in:
            return None
        if self.batching.rows != self.batching.size:
            if needs_sync:
                raise self._share_built_in("batch norm", None, "sync_batch_norm=False")
            self.require_mean("the loss", found.obstacle)
            if len(model.optimizer_calls) > 1:
                raise self._share_built_in("an update that follows another", None, None)
        elif needs_sync or found.obstacle is not None or len(model.optimizer_calls) > 1:
            return None
        return Parts(weight, found.divisors)

    def may_repeat_one_row(self, model: ModelSpec) -> bool:
        """Whether a batch of one record, which the graph refuses, can be run as two copies.

        That changes neither a mean nor batch norm's statistics.
        """
        if self.takes_one_row or model.loss is None:
            return False
        return self._reductions(model)[0].obstacle is None

    def report(self, model: ModelSpec, found: Partition) -> None:
        """Tell the user what the partitioned step costs."""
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

    def require_mean(self, figure: str, obstacle: tf.Operation | None) -> None:
        """Refuse a figure that mixes records, in a graph that takes only a part of the batch."""
        if obstacle is not None and SUMMED_LOSS not in self.ignore:
            raise self._share_built_in(figure, obstacle, f"ignore=[{SUMMED_LOSS!r}]")

    def _reductions(self, model: ModelSpec) -> tuple[Reductions, Weight | None]:
        """Find out whether the step is a mean over records, with metrics that are sums."""
        counting = [op for op in model.metric_ops if is_write(op.type)]
        effects = [op for op in model.side_effects if op not in model.metric_ops]
        sums = [each for each in map(increment_of, counting) if each is not None]
        means = [*model.objectives, *model.means.values()]
        roots = [model.loss, *means, *sums, *effects]
        found = Reductions(model, roots, self.batching, is_training=True)
        weight = found.mean(model.loss)
        for tensor in means:
            found.objective(tensor)
        for tensor in sums:
            found.sum(tensor)
        others = [*(op for op in counting if increment_of(op) is None), *_updates_on_batch(model)]
        found.obstacle = found.obstacle or next(iter(others), None)
        return found, weight

    def _share_built_in(
        self, what: str, op: tf.Operation | None, opt_out: str | None
    ) -> TrainingError:
        rows, size = self.batching.rows, self.batching.size
        return TrainingError(
            f"{what} needs all {size} records of a batch at once, but the graph has {rows} rows "
            "built in; leave the batch size open, and read it with tf.shape"
            + f". To compute each {rows} rows apart and average the results, pass {opt_out}"
            * bool(opt_out)
            + ("" if op is None else where(op))
        )


def _updates_on_batch(model: ModelSpec) -> list[tf.Operation]:
    """The ops of the update that use the records other than through the gradients.

    An identity only returns the loss, as slim's train op does.
    """
    marks = {op for call in model.optimizer_calls for op in call.ops}
    computed = descendants((t.op for t in model.placeholders), model.training_ops - marks)
    return [op for op in computed & model.update_ops if op.type != "Identity"]


def _described(model: ModelSpec, collective: CollectiveInfo) -> str:
    shape = ", ".join("?" if size is None else str(size) for size in collective.shape)
    name = collective.node.removeprefix(STEP_SCOPE)
    return f"{collective.kind} of {name!r}, shape [{shape}]{line_of_node(model.graph, name)}"
