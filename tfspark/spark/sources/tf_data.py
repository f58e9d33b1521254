"""Reads a ``tf.data`` dataset, once, on the driver."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow import data as tf_data

from tfspark.data.blocks import PICKLED, to_blocks
from tfspark.data.limits import require_shallow
from tfspark.data.schema import Schema, Split
from tfspark.data.schema_inference import infer_structure, is_container
from tfspark.errors import DataError
from tfspark.spark.cached_split import Source
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.serialization import to_pickled_blocks
from tfspark.spark.sources.base import by_split, make_dataset
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.parallelize import parallelize_blocks
from tfspark.spark.sources.schema_parsing import dtype_name

_ARGUMENTS = {Split.TRAINING: "dataset", Split.VALIDATION: "validation_dataset"}


def read_tf_data(
    dataset: Any, validation: Any, is_checked: bool, is_batched: bool, config: DatasetConfig
) -> DistributedDataset:
    config.refuse_needless_declaration("without one, element_spec says what the inputs are")
    given = {
        split: _of_single_records(_ARGUMENTS[split], each, is_checked, is_batched)
        for split, each in by_split(dataset, validation).items()
    }
    element = given[Split.TRAINING].element_spec
    schema = _schema(element, needs_ranks=not config.transforms)
    for other in given.values():
        try:
            tf.nest.assert_same_structure(element, other.element_spec)
        except (TypeError, ValueError):
            raise ValueError("validation_dataset must be nested as dataset is") from None

    def source(split: Split, each: Any) -> Source:
        records = _elements(split, each)
        if config.transforms:
            return parallelize_blocks("tf.data dataset", split, to_pickled_blocks(PICKLED, records))
        flat = (schema.parts(r) if is_container(element) else [r] for r in records)
        return parallelize_blocks("tf.data dataset", split, to_blocks(Schema(schema.specs), flat))

    return make_dataset(schema, given, source, config)


def _schema(element: Any, needs_ranks: bool) -> Schema:
    require_shallow("the dataset's element", element)
    nesting, specs = infer_structure(element), []
    parts = nesting.parts(element) if is_container(element) else [element]
    for spec, part in zip(nesting.specs, parts, strict=True):
        if not isinstance(part, tf.TensorSpec):
            raise ValueError(
                f"the dataset's {spec.name!r} is a {type(part).__name__}; map it to a dense "
                "tensor, whose length may vary"
            )
        if part.shape.rank is None and needs_ranks:
            raise ValueError(
                f"the dataset's {spec.name!r} has no known rank; map it through tf.ensure_shape"
            )
        shape = () if part.shape.rank is None else tuple(part.shape.as_list())
        specs.append(replace(spec, shape=shape, dtype=dtype_name(spec.name, part.dtype)))
    return Schema(nesting.nest(specs))


def _of_single_records(argument: str, dataset: Any, is_checked: bool, is_batched: bool) -> Any:
    if not isinstance(dataset, tf_data.Dataset):
        raise TypeError(f"{argument} must be a tf.data.Dataset, not a {type(dataset).__name__}")
    stages = _stages(dataset)
    is_endless = tf.executing_eagerly() and dataset.cardinality() == tf_data.INFINITE_CARDINALITY
    if is_endless or (is_checked and _comes_last(stages, "Repeat", before=("Take", "TakeWhile"))):
        raise ValueError(
            f"{argument} repeats or never ends; leave out .repeat(), and set the number of epochs "
            "with MaxEpoch"
        )
    if is_batched:
        return dataset.unbatch()
    if is_checked and _comes_last(stages, "Batch", before=("Unbatch", "FlatMap", "Interleave")):
        raise ValueError(
            f"{argument} is batched; leave out .batch() and pass batch_size=, or pass "
            "batch_outside=True to have the batches taken apart"
        )
    return dataset


def _stages(dataset: Any) -> list[str]:
    """Lists the stages, last first, from private attributes: no public call describes them."""
    names = []
    while dataset is not None:
        dataset = getattr(dataset, "_dataset", dataset)  # a TF 1 dataset wraps its last stage
        names.append(type(dataset).__name__.strip("_").removesuffix("Dataset"))
        dataset = next(iter(dataset._inputs()), None)
    return names


def _comes_last(stages: list[str], kind: str, before: tuple[str, ...]) -> bool:
    """Whether there is a stage of this kind, which none of ``before`` undoes later."""
    return next((s.endswith(kind) for s in stages if s.endswith((kind, *before))), False)


def _elements(split: str, dataset: Any) -> Iterator[Any]:
    count = 0
    try:
        for element in dataset.as_numpy_iterator() if tf.executing_eagerly() else _run(dataset):
            yield element
            count += 1
    except tf.errors.OpError as error:
        cause = error.message.split("}} ")[-1].strip().splitlines()[0]
        raise DataError(
            f"the {split} tf.data dataset failed at record {count} (counted from 0): {cause:.300}"
        ) from None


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
