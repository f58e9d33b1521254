"""How many workers to use, and which batch sizes the graph will meet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import tensorflow.compat.v1 as tf

from tfspark import lint
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.train_step import TrainStep
from tfspark.data.bucket_sampler import Sampler
from tfspark.data.padding import choose_padded_sizes
from tfspark.data.sampler import BatchSampler
from tfspark.data.schema import Split
from tfspark.errors import DataError

_LEAST_ROWS = 8  # for each worker in a step; with fewer, the all-reduce costs more than it saves


def default_workers(slots: int, batch_rows: int) -> int:
    return max(1, min(slots, batch_rows // _LEAST_ROWS))


def inference_batch_sizes(model: ModelSpec, rows: int) -> tuple[int, dict[int, int]]:
    """The rows of a full batch, and the padded size for each row count that the graph refuses."""
    outputs, fixed = tf.nest.flatten(model.outputs), _fixed_sizes(model)
    if fixed or not _runs_at(model, outputs, rows + 1, outputs):
        rows = min(fixed, default=rows)
        return rows, dict.fromkeys(range(1, rows), rows)
    return rows, {} if _runs_at(model, outputs, 1, outputs) else {1: 2}


class BatchSizes:
    """Asks the shape checker which row counts the graph accepts, once for each."""

    def __init__(self, model: ModelSpec, batch_size: int, workers: int | None, slots: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._accepts = cache(self._check)
        fixed = _fixed_sizes(model)
        self._fixed = min(fixed, default=None)
        self.workers = workers or default_workers(slots, batch_size)
        sampler = BatchSampler(batch_size, batch_size, self.workers)
        #: The rows of one run of the graph on a full batch.
        self.full_sizes = sorted(fixed or sampler.row_counts())
        #: Whether the graph has the whole batch's size built in, so that no op can be split.
        self.is_indivisible = not self._trains(batch_size + 1) and self._trains(batch_size)
        #: Whether the graph takes any large batch, and whether it takes a single row.
        self.is_open = self._trains(batch_size + 1) and self._trains(batch_size)
        self.takes_one_row = self._trains(1)
        # A top k over the batch, say, takes any large batch but not a worker's share.
        needs_many = not self._trains(max(2, self.full_sizes[0])) and self._trains(batch_size)
        if model.loss is None or self.is_indivisible or needs_many:
            self.full_sizes = [batch_size]
            return
        # A graph written for TFPark may hard-code the batch size divided by the core count.
        per_slot, rest = divmod(batch_size, slots)
        is_open = not (workers or fixed or rest)
        if is_open and not all(map(self._trains, self.full_sizes)) and self._trains(per_slot):
            self.full_sizes = [per_slot]

    def preflight(self, ignore: Sequence[str]) -> None:
        loss = self._model.loss
        if loss is None:
            # The step chooses its own gradients, and is given whole batches with no padding.
            loss = self._model.checked_loss
            ignore = (*ignore, "no-gradient", "fixed-batch-size")
        if loss is None:
            return
        lint.preflight(
            loss,
            inputs=self._model.placeholders,
            constants=self._model.train_feeds,
            batch_sizes=self.full_sizes,
            ignore=ignore,
        )

    def for_launch(
        self, step: TrainStep, split: Split, sampler: Sampler, ends_epoch: bool
    ) -> dict[int, int]:
        """How to run the short batches that the graph refuses. Raises if one cannot be padded."""
        is_training, validation = split == Split.TRAINING, step.step_spec.validation
        whole = replace(sampler, workers=1).row_counts()
        if is_training and step.alone.parts:
            return self._padded_sizes(split, sampler.row_counts() | whole)
        if not is_training and not (validation and validation.needs_whole_batches):
            return self._padded_sizes(split, sampler.row_counts())
        sizes = self._padded_sizes(
            split, whole & {1} if is_training and step.may_repeat_one_row else ()
        )
        if ends_epoch or not is_training:
            self._require_rows(split, whole - sizes.keys())
        return sizes

    def _padded_sizes(self, split: str, counts: Iterable[int]) -> dict[int, int]:
        return choose_padded_sizes(counts, self.full_sizes, partial(self._accepts, split))

    def _require_rows(self, split: str, counts: Iterable[int]) -> None:
        """Refuse a short last batch that the graph cannot take."""
        for rows in counts if self.is_indivisible or split == Split.TRAINING else ():
            if rows < self._batch_size and not self._accepts(split, rows):
                raise DataError(
                    f"the model cannot take the last {split} batch, whose {rows} records are fewer "
                    f"than {self._batch_size}; read the batch size with tf.shape and give "
                    "tf.squeeze an axis, or leave those records out"
                )

    def _trains(self, rows: int) -> bool:
        return self._accepts(Split.TRAINING, rows)

    def _check(self, split: str, rows: int) -> bool:
        model = self._model
        if self._fixed is not None:
            return rows == self._fixed
        if split == Split.TRAINING:
            roots, inputs = model.batch_roots, model.placeholders
            return lint.runs_at(roots, rows, inputs=inputs, constants=model.train_feeds)
        compared = [*model.evaluation.outputs, *model.evaluation.labels]
        return _runs_at(model, model.validation_roots, rows, compared)


def _fixed_sizes(model: ModelSpec) -> list[int]:
    """The batch sizes that the placeholders' shapes fix, in ascending order."""
    return sorted({t.shape.as_list()[0] for t in model.placeholders if t.shape.rank} - {None})


def _runs_at(
    model: ModelSpec, roots: Sequence[tf.Tensor], rows: int, per_row: Sequence[tf.Tensor]
) -> bool:
    """Whether ``roots`` run in inference mode, and each of ``per_row`` keeps its batch axis."""
    if rows == 1 and any(tensor.shape.rank is None for tensor in per_row):
        return False  # tf.squeeze without an axis would remove the batch axis
    return lint.runs_at(roots, rows, inputs=model.placeholders, constants=model.eval_feeds)
