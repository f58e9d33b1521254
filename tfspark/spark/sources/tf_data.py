"""Makes a dataset of a ``tf.data`` pipeline: the driver reads its source, and keeps its maps."""

import contextlib
import hashlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow import data as tf_data

from tfspark.data.blocks import BLOCK_BYTES, PICKLED, BadRecord, Block, group_by_size, to_blocks
from tfspark.data.limits import require_shallow
from tfspark.data.schema import FieldSpec, Schema, Split
from tfspark.data.schema_inference import infer_structure, is_container
from tfspark.errors import DataError
from tfspark.graph.maps.program import Maps
from tfspark.spark.cached_split import CachedSplit, Source
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.serialization import to_pickled_blocks
from tfspark.spark.sources import tf_data_stages
from tfspark.spark.sources.arrays import array_blocks
from tfspark.spark.sources.base import by_split, make_dataset
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.parallelize import parallelize_blocks
from tfspark.spark.sources.schema_parsing import dtype_name
from tfspark.spark.sources.tf_data_plan import Plan, Planner, endless, shape_of

_ARGUMENTS = {Split.TRAINING: "dataset", Split.VALIDATION: "validation_dataset"}


@dataclass(frozen=True)
class Given:
    """The arguments that say how to read the pipelines."""

    batch_outside: bool
    is_checked: bool
    has_batch_size: bool
    shuffle: bool | None
    #: For a split that is read only so far, how many batches that is. It may then be endless.
    most_batches: Mapping[Split, int] = field(default_factory=dict)
    shuffles_batches: bool = False  # ``shuffle`` keeps each batch together, as for a ``PyDataset``
    names: Mapping[Split, str] = field(default_factory=lambda: _ARGUMENTS)


def read_tf_data(
    dataset: Any, validation: Any, given: Given, config: DatasetConfig
) -> DistributedDataset:
    config.refuse_needless_declaration("without one, element_spec says what the inputs are")
    pipelines = {
        split: _Pipeline(split, each, given, config)
        for split, each in by_split(dataset, validation).items()
    }
    training = pipelines[Split.TRAINING]
    schema = _common_schema(list(pipelines.values()), needs_ranks=not config.transforms)
    if config.transforms:
        sources = {split: own.source(PICKLED) for split, own in pipelines.items()}
        _adopt_batching(pipelines, given, config)
        return make_dataset(schema, sources, config)
    splits = {}
    for split, own in pipelines.items():
        stored, maps = schema, None
        if own.plan.stages:
            stored = element_schema(own.source_element)
            maps = Maps(own.plan.stages, stored, schema)
            maps = replace(maps, pipeline=maps)
        splits[split] = CachedSplit(split, own.source(stored), stored, maps)
    _adopt_batching(pipelines, given, config)
    if training.plan.stages:
        config.transforms = dict.fromkeys(Split, splits[Split.TRAINING].function)
    return DistributedDataset(schema, splits, config)


def element_schema(element: Any, needs_ranks: bool = True, owner: str = "the dataset") -> Schema:
    """The schema of records that have this ``element_spec``."""
    require_shallow(f"{owner}'s element", element)
    nesting, specs = infer_structure(element), []
    parts = nesting.parts(element) if is_container(element) else [element]
    for spec, part in zip(nesting.specs, parts, strict=True):
        if (shape := shape_of(part)) is None and not isinstance(part, tf.TensorSpec):
            raise ValueError(
                f"{owner}'s {spec.name!r} is a {type(part).__name__}; map it to a dense "
                "tensor, whose length may vary"
            )
        if shape is None and needs_ranks:
            raise ValueError(
                f"{owner}'s {spec.name!r} has no known rank; map it through tf.ensure_shape"
            )
        dtype = dtype_name(spec.name, part.dtype)
        specs.append(replace(spec, shape=tuple(shape or ()), dtype=dtype))
    return nesting.with_specs(specs)


class _Pipeline:
    """One split's pipeline. Reading its source shows its batch size, and whether it shuffles."""

    def __init__(self, split: Split, dataset: Any, given: Given, config: DatasetConfig) -> None:
        self.split, self.argument = split, given.names[split]
        if not isinstance(dataset, tf_data.Dataset):
            raise TypeError(
                f"{self.argument} must be a tf.data.Dataset, not a {type(dataset).__name__}"
            )
        last = tf_data_stages.unwrapped(dataset)
        self.is_batched = given.batch_outside or (
            given.is_checked and tf_data_stages.is_batched(last)
        )
        self.plan: Plan = Planner(self.argument, not config.transforms).plan(last, self.is_batched)
        self._most = 0  # of the elements of a generator, which may never end
        if split not in given.most_batches:
            if self.plan.repeats:
                raise endless(self.argument)
        elif self.plan.may_change and not self.plan.shuffles and _is_uncounted(dataset):
            self._most = given.most_batches[split] * (self.plan.batch_size or 1)
            self.plan = replace(self.plan, source=self.plan.source.take(self._most))
        self.element = self._of_record(dataset.element_spec, self.is_batched)
        source = self.plan.source
        self.source_element = self._of_record(source.element_spec, self.plan.holds_batches)
        self.shuffles = {"batches" if each.of_batches else "records" for each in self.plan.shuffles}
        is_asked = not self.is_batched if given.shuffle is None else given.shuffle
        if is_asked and split == Split.TRAINING:
            self.shuffles.add("batches" if given.shuffles_batches else "records")
        self.batch_sizes = [self.plan.batch_size] if self.plan.batch_size else []
        self._skips = self.plan.ignores_errors or config.skips_bad

    def source(self, stored: Schema) -> Source:
        return parallelize_blocks("tf.data dataset", self.split, self._blocks(stored))

    def _blocks(self, stored: Schema) -> Iterable[Block]:
        plan, element = self.plan, self.source_element
        drops = plan.drops_remainder and not (self.draws_remainder or plan.repeats == "records")
        order, flat = stored.parts(_numbered(stored.tree)), Schema(stored.specs)
        if stored != PICKLED and not plan.may_change and _is_fixed(element):
            return _joined(flat, ([batch[n] for n in order] for batch in self._batches(drops)))
        records = self._records(self.batch_sizes)
        if plan.may_change:
            records = self._if_repeatable(records)
        if drops:
            records = _whole_batches(records, self.batch_sizes[0])
        if stored == PICKLED:
            return to_pickled_blocks(
                PICKLED, map(partial(tf.nest.pack_sequence_as, element), records)
            )
        return to_blocks(flat, ([record[n] for n in order] for record in records))

    @property
    def draws_remainder(self) -> bool:
        """Whether the records of the dropped batch are known only once the epoch is planned."""
        return self.plan.drops_remainder and ("records" in self.shuffles or self._skips)

    def _of_record(self, element: Any, is_batch: bool) -> Any:
        def row(spec: Any) -> Any:
            if not isinstance(spec, tf.TensorSpec):
                return spec
            if spec.shape.rank == 0:
                raise ValueError(f"{self.argument} is not batched; end it with .batch()")
            return tf.TensorSpec(spec.shape[1:], spec.dtype)

        require_shallow("the dataset's element", element)
        return tf.nest.map_structure(row, element) if is_batch else element

    def _batches(self, drops_remainder: bool) -> Iterator[list[np.ndarray]]:
        """Yields flattened batches, which are read many times as fast as single records."""
        source, count = self.plan.source, 0
        if self.plan.holds_batches:
            yield from self._read(source, self.batch_sizes)
            return
        try:
            for parts in _flat_elements(source.batch(self.plan.batch_size or 32, drops_remainder)):
                yield parts
                count += len(parts[0])
        except tf.errors.OpError:
            deque(self._read(source.skip(count), [], count), 0)  # which names the record
            raise

    def _records(self, batch_sizes: list[int]) -> Iterator[Sequence[Any]]:
        """Yields flattened records."""
        for parts in self._read(self.plan.source, batch_sizes):
            yield from zip(*parts, strict=True) if self.plan.holds_batches else [parts]

    def _read(self, source: Any, batch_sizes: list[int], count: int = 0) -> Iterator[list[Any]]:
        """Yields flattened elements. If those are batches, their sizes are added to the list."""
        try:
            for parts in _flat_elements(source):
                if self.plan.holds_batches:
                    batch_sizes.append(len(parts[0]))
                yield parts
                count += batch_sizes[-1] if self.plan.holds_batches else 1
        except tf.errors.OpError as error:
            cause = error.message.split("}} ")[-1].strip().splitlines()[0]
            raise DataError(
                f"the {self.split} tf.data dataset failed at record {count} (counted from 0): "
                f"{cause:.300}"
            ) from None

    def _if_repeatable(self, records: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        """Yields the records, then reads them again: Python code can be random in many ways."""
        digests = array("Q")
        for record in records:
            digests.append(_digest(record))
            yield record
        elements = len(self.batch_sizes) if self.plan.holds_batches else len(digests)
        if self.split == Split.TRAINING and elements == self._most:
            return  # every epoch has records of its own
        first = np.array(digests)
        second = np.fromiter(map(_digest, self._records([])), np.uint64)
        if not (len(second) or self.plan.was_read):
            return  # a generator that runs only once
        if not np.array_equal(np.sort(first), np.sort(second)):
            raise ValueError(
                f"{self.argument} gave other records when it was read again, but its Python code "
                "runs only once, on the driver; move the random part into a map of TensorFlow "
                "ops, or into a TFDataset's transform="
            )
        if not np.array_equal(first, second):
            starts = np.arange(0, len(first), max(self.batch_sizes, default=len(first)))
            one, other = (np.sort(np.add.reduceat(each, starts)) for each in (first, second))
            self.shuffles.add("batches" if len(starts) > 1 and (one == other).all() else "records")


def _digest(record: Sequence[Any]) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in map(np.asarray, record):
        digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
    return int.from_bytes(digest.digest())


def _common_schema(pipelines: Sequence[_Pipeline], needs_ranks: bool) -> Schema:
    """The training records' schema, in which a size varies if validation has another."""
    training, *others = pipelines
    tree = element_schema(training.element, needs_ranks).tree
    for other in others:
        try:
            tf.nest.assert_same_structure(training.element, other.element)
        except (TypeError, ValueError):
            raise ValueError(f"{other.argument} must be nested as {training.argument} is") from None
        if other.plan.stages:  # other records are converted as they are read
            own = element_schema(other.element).tree
            tree = tf.nest.map_structure(partial(_with_sizes_of, other), tree, own)
    if values := next(filter(None, (each.plan.pad_values for each in pipelines)), None):
        tree = tf.nest.map_structure(lambda s, n: s.padded_with(values[n]), tree, _numbered(tree))
    return Schema(tree)


def _with_sizes_of(pipeline: _Pipeline, spec: FieldSpec, other: FieldSpec) -> FieldSpec:
    if (spec.dtype, len(spec.shape)) != (other.dtype, len(other.shape)):
        raise ValueError(
            f"{spec.name!r} is {spec} in training, but {other} in {pipeline.argument}; map them "
            "to one type and rank"
        )
    pairs = zip(spec.shape, other.shape, strict=True)
    return replace(spec, shape=tuple(own if its in (own, None) else None for own, its in pairs))


def _adopt_batching(
    pipelines: Mapping[Split, _Pipeline], given: Given, config: DatasetConfig
) -> None:
    """Give ``config`` what the pipelines say of their batches. Their sources have been read."""
    training = pipelines[Split.TRAINING]
    config.shuffle = bool(training.shuffles)
    for split, own in pipelines.items():
        if own.plan.ignores_errors and not config.max_bad_records:
            config.max_bad_records = 2**62
        config.amend_epochs(split, repeats=own.plan.repeats, is_shuffled=bool(own.shuffles))
        if not own.batch_sizes:
            continue
        size, *others = own.batch_sizes
        if given.has_batch_size and (given.batch_outside or config.batch_size < 0):
            continue
        if set(others[:-1]) - {size} or max(others, default=0) > size:
            raise ValueError(
                f"the batches of {own.argument} differ in size, and tfspark's cannot; batch its "
                "records anew with TFDataset.from_tf_data_dataset(..., batch_size, "
                "batch_outside=True), and bucket_by= if they were bucketed"
            )
        if split == Split.VALIDATION:
            config.validation_batch_size = size
        elif given.has_batch_size and size != config.batch_size:
            raise ValueError(
                f"{own.argument} is batched by {size}, but batch_size is {config.batch_size}; "
                "leave one out, or pass remove_checking=True if each element is one record"
            )
        else:
            config.batch_size = size
        keeps_batches = own.shuffles == {"batches"}
        config.amend_epochs(split, drops_remainder=own.draws_remainder, keeps_batches=keeps_batches)


def _is_uncounted(dataset: Any) -> bool:
    return (tf_data_stages.number(dataset.cardinality()) or -1) < 0


def _numbered(tree: Any) -> Any:
    """The tree with each leaf's place in TensorFlow's order, which sorts a dict's keys."""
    return tf.nest.pack_sequence_as(tree, range(len(tf.nest.flatten(tree))))


def _whole_batches(records: Iterable[Any], size: int) -> Iterator[Any]:
    rest = iter(records)
    while len(batch := list(islice(rest, size))) == size:
        yield from batch


def _is_fixed(element: Any) -> bool:
    specs = tf.nest.flatten(element)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)


def _joined(flat: Schema, batches: Iterable[list[np.ndarray]]) -> Iterator[Block]:
    def size(batch: list[np.ndarray]) -> int:
        texts = (array for array in batch if array.dtype == object)
        return sum(array.nbytes for array in batch) + sum(sum(map(len, t.flat)) for t in texts)

    start = 0
    for group in group_by_size(batches, size, BLOCK_BYTES):
        arrays = list(map(np.concatenate, zip(*group, strict=True)))
        try:
            yield from array_blocks(flat, arrays)
        except BadRecord as bad:
            raise BadRecord(start + bad.index, str(bad)) from None
        start += len(arrays[0])


def _flat_elements(dataset: Any) -> Iterator[list[Any]]:
    elements = dataset.as_numpy_iterator() if tf.executing_eagerly() else _run(dataset)
    return map(tf.nest.flatten, elements)


def _run(dataset: Any) -> Iterator[Any]:
    iterator = tf.data.make_initializable_iterator(dataset)
    following = iterator.get_next()
    with contextlib.closing(tf.Session()) as session:
        session.run(tf.tables_initializer())
        session.run(iterator.initializer)
        fetch = session.make_callable(following)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield fetch()
