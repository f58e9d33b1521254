"""Reads NumPy arrays on the driver."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from tfspark.data.bad_records import LeftOut
from tfspark.data.blocks import BLOCK_BYTES, PICKLED, Block, cast_blocks, encode_block, to_blocks
from tfspark.data.casting import cast_numbers
from tfspark.data.column import to_arrow
from tfspark.data.limits import MOST_RECORD_BYTES, require_shallow, too_large
from tfspark.data.schema import STRING, BadValue, FieldSpec, Schema, Split
from tfspark.data.schema_inference import FieldStats, infer_structure, is_container
from tfspark.errors import DataError
from tfspark.spark.cached_split import Source
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.serialization import to_pickled_blocks
from tfspark.spark.sources.base import make_dataset
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.pandas_frames import (
    ColumnList,
    Matrix,
    as_arrays,
    check_same_columns,
    column_names,
)
from tfspark.spark.sources.parallelize import parallelize_blocks


def read_arrays(tensors: Any, val_tensors: Any, config: DatasetConfig) -> DistributedDataset:
    config.refuse_needless_declaration("without one, the arrays say what the inputs are")
    require_shallow("tensors or val_tensors", tensors, val_tensors)
    check_same_columns(tensors, val_tensors)
    config.pandas_columns = column_names(tensors)
    is_bare = not is_container(tensors) or isinstance(tensors, ColumnList)
    is_raw = bool(config.transforms)
    tensors, val_tensors = (_nested(as_arrays(each, is_raw)) for each in (tensors, val_tensors))
    nesting = infer_structure(tensors, _holds_arrays)
    given = {Split.TRAINING: _arrays("tensors", nesting, tensors)}
    if val_tensors is not None:
        given[Split.VALIDATION] = _arrays("val_tensors", nesting, val_tensors)
    specs = list(map(_spec, nesting.specs, zip(*given.values(), strict=True)))
    for number, part in enumerate(nesting.parts(tensors)):
        if isinstance(part, Matrix) and not config.transforms:
            specs[number] = replace(specs[number], columns=part.columns)
    schema = nesting.with_specs(specs)

    def source(split: Split, arrays: list[np.ndarray]) -> Source:
        if not config.transforms:
            exact = replace(Schema(specs).with_doubles(), left_out=LeftOut(config.max_bad_records))
            made = parallelize_blocks("array", split, array_blocks(exact, arrays), cast_blocks)
            return replace(made, left_out=exact.left_out)
        records = map(schema.nest, zip(*arrays, strict=True))
        if is_bare:
            records = map(itemgetter(0), records)
        return parallelize_blocks("array", split, to_pickled_blocks(PICKLED, records))

    return make_dataset(schema, {name: source(name, own) for name, own in given.items()}, config)


def _nested(structure: Any) -> Any:
    """One array, or the columns of one DataFrame, are features that have no labels."""
    is_nested = is_container(structure) and not isinstance(structure, ColumnList)
    return structure if is_nested or structure is None else (structure,)


def _holds_arrays(part: Any) -> bool:
    """Whether a part nests arrays. A list without arrays is an error that ``_arrays`` reports."""
    if isinstance(part, list | tuple):
        return any(hasattr(inner, "__array__") or _holds_arrays(inner) for inner in part)
    return isinstance(part, Mapping)


def _arrays(argument: str, nesting: Schema, structure: Any) -> list[np.ndarray]:
    try:
        if len(infer_structure(structure, _holds_arrays).specs) != len(nesting.specs):
            raise ValueError
        parts = nesting.parts(structure)
    except (BadValue, ValueError):
        raise ValueError("val_tensors must be nested as tensors is") from None
    for spec, part in zip(nesting.specs, parts, strict=True):
        if not hasattr(part, "__array__") or not np.ndim(part):
            raise TypeError(
                f"{argument} must hold arrays with one row for each record, but {spec.name!r} is "
                f"a {type(part).__name__}; convert it with np.array"
            )
    arrays = [part if np.ma.is_masked(part) else np.asarray(part) for part in parts]
    if len({len(array) for array in arrays}) > 1:
        rows = ", ".join(f"{s.name} {len(a)}" for s, a in zip(nesting.specs, arrays, strict=True))
        raise ValueError(f"the arrays in {argument} need the same number of rows, but have {rows}")
    if (size := sum(array[:1].nbytes for array in arrays)) > MOST_RECORD_BYTES:
        raise DataError(f"each record of {argument} is too large: {too_large(size)}")
    return arrays


def _spec(named: FieldSpec, arrays: tuple[np.ndarray, ...]) -> FieldSpec:
    """Infers the spec from the training array. Validation rows can only make a size vary."""
    seen = reduce(FieldStats.__or__, map(_field_stats, arrays))
    own = _field_stats(arrays[0])
    shape = seen.shape if arrays[0].dtype == object else arrays[0].shape[1:]
    spec = replace(named, shape=shape, dtype=own.dtype).as_float32()
    # Integers among doubles are cast now, while one that float32 would round can still be told.
    return spec if all(a.dtype.kind == "f" for a in arrays) else replace(spec, is_narrowed=False)


def _field_stats(array: np.ndarray) -> FieldStats:
    if _is_text(array):
        return FieldStats.of_value("")
    if array.dtype == object:  # the rows may differ in length
        return reduce(FieldStats.__or__, map(FieldStats.of_value, array), FieldStats())
    return FieldStats.of_value(np.empty(array.shape[1:], array.dtype))


def _is_text(array: np.ndarray) -> bool:
    """Whether it has one ``str`` for each record."""
    return array.dtype == object and array.ndim == 1 and set(map(type, array)) == {str}


def _is_plain(spec: FieldSpec, array: np.ndarray) -> bool:
    """Whether its rows can be converted all at once."""
    if type(array) is not np.ndarray or array.shape[1:] != spec.shape:
        return False
    if spec.dtype != STRING:
        return array.dtype.kind in "biufc"
    return array.dtype == object and set(map(type, array.flat)) in ({str}, {bytes})


def array_blocks(flat: Schema, arrays: list[np.ndarray]) -> Iterator[Block]:
    pairs = list(zip(flat.specs, arrays, strict=True))
    if not all(_is_plain(spec, array) for spec, array in pairs):
        yield from to_blocks(flat, zip(*arrays, strict=True))
        return
    for start, end in pairwise([*_block_starts(pairs), len(arrays[0])]):
        yield encode_block(_encode, flat.specs, [array[start:end] for array in arrays], start)


def _block_starts(pairs: list[tuple[FieldSpec, np.ndarray]]) -> Sequence[int]:
    """The first row of each block of about ``BLOCK_BYTES``."""
    rows, row_bytes = len(pairs[0][1]), max(1, sum(array[:1].nbytes for _, array in pairs))
    texts = [array for spec, array in pairs if spec.dtype == STRING]
    if not texts:
        return range(0, rows, max(1, BLOCK_BYTES // row_bytes))
    lengths = (np.fromiter(map(len, array.flat), np.int64).reshape(rows, -1) for array in texts)
    sizes = row_bytes + sum(each.sum(axis=1) for each in lengths)
    return np.flatnonzero(np.diff(np.cumsum(sizes) // BLOCK_BYTES, prepend=-1)).tolist()


def _encode(spec: FieldSpec, rows: np.ndarray) -> pa.Array:
    if spec.dtype == STRING:
        texts = rows.ravel().tolist()
        if isinstance(texts[0], str):
            texts = [text.encode(errors="surrogateescape") for text in texts]
        return to_arrow(spec, len(rows), texts)
    sizes = np.full(len(rows), rows[0].size)
    return to_arrow(spec, len(rows), cast_numbers(spec, rows.ravel(), sizes))
