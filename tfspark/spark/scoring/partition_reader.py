"""Reads a partition of a ``Source`` in a scoring task, and applies the transform and the maps."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyspark import TaskContext

from tfspark.data.blocks import BadRecord, Block
from tfspark.data.encoding import Reader
from tfspark.data.processor import Processor
from tfspark.data.projection import to_projected_blocks
from tfspark.data.random_transforms import MustNotBeRandom
from tfspark.data.schema import Schema
from tfspark.data.transform import Transform
from tfspark.errors import DataError

_FIRST_ROWS, _MAPPED_BYTES = 16, 16 << 20  # a decoded picture may be far larger than its record


@dataclass(frozen=True)
class PartitionReader:
    """Turns a partition into blocks that hold only the inputs that the model uses."""

    read: Reader
    stored: Schema  # what ``read`` is given; without a transform, it may drop unused inputs
    schema: Schema  # of whole records, after any transform
    used: tuple[int, ...]  # numbers of inputs in ``schema``
    transform: Transform | None
    seed: int
    maps: Processor | None = None  # from the ``used`` inputs to those of the model

    def __call__(self, partition: Iterable[Any]) -> Iterator[Block]:
        blocks = self._unmapped(partition)
        return blocks if self.maps is None else self._mapped(self.maps, blocks)

    def _mapped(self, maps: Any, blocks: Iterable[Block]) -> Iterator[Block]:
        maps, start, size = replace(maps, partition=_partition()), 0, _FIRST_ROWS
        for block in blocks:
            done = 0
            while len(rows := np.arange(done, min(done + size, block.rows))):
                mapped = maps.apply(
                    None, block.columns, rows, start + rows, self.seed, _partition()
                )
                size = max(1, _MAPPED_BYTES * len(rows) // max(1, mapped.batch.nbytes))
                done += len(rows)
                yield mapped
            start += block.rows

    def _unmapped(self, partition: Iterable[Any]) -> Iterator[Block]:
        blocks = _naming_bad_records(self.read(self.stored, partition))
        if self.transform is None:
            return map(self._select, blocks)
        outputs = self._transformed(self.transform, blocks)
        blocks = _naming_bad_records(to_projected_blocks(self.used, self.schema, outputs))
        return self.transform.isolated(blocks)

    def _select(self, block: Block) -> Block:
        block = block if len(block.specs) == len(self.used) else block.select(self.used)
        pairs = zip(block.specs, self.used, strict=True)
        padded = [own.padded_with(self.schema.specs[number].pad_value) for own, number in pairs]
        return Block(padded, block.batch)

    def _transformed(self, transform: Transform, blocks: Iterable[Block]) -> Iterator[Any]:
        """Positions count within the partition, since a lazy job cannot know the others' sizes."""
        start, transform = 0, replace(transform, partition=_partition())
        for block in blocks:
            rows = np.arange(block.rows)
            yield from transform.outputs(block.columns, rows, start + rows, self.seed, _partition())
            start += block.rows


def without_labels(
    transform: Callable[[Any], Any], labels: Sequence[Any], kind: type = tuple, is_bare: bool = True
) -> Callable[[Any], Any]:
    """Make a transform of whole records take records without ``labels``, which it gets instead.

    A whole record is a ``kind``. ``is_bare`` says that a given record is its first part alone.
    """
    if isinstance(transform, MustNotBeRandom):
        return MustNotBeRandom(without_labels(transform.function, labels, kind, is_bare))

    def with_labels(record: Any) -> Any:
        try:
            return transform(kind([*([record] if is_bare else record), *copy.deepcopy(labels)]))
        except Exception as error:
            if labels:
                error.add_note(
                    "The records have no labels, so the transform got None for them. Let it pass "
                    "None on, or add labels of any value."
                )
            raise

    return with_labels


def _partition() -> int:
    task = TaskContext.get()
    return 0 if task is None else task.partitionId()


def _naming_bad_records(blocks: Iterable[Block]) -> Iterator[Block]:
    try:
        yield from blocks
    except BadRecord as bad:
        place = f"record {bad.index} of partition {_partition()} (both counted from 0)"
        raise DataError(f"{place}: {bad}") from None
