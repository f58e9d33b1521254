"""Checks and converts the Arrow batches of a Spark DataFrame to blocks, a column at a time."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfspark.data.binding import match_names, named
from tfspark.data.blocks import BLOCK_BYTES, BadRecord, Block, encode_block, encode_rows
from tfspark.data.casting import cast_numbers, row_of
from tfspark.data.column import to_arrow
from tfspark.data.python_values import python_values
from tfspark.data.raw_schema import PYTHON_CELLS, RawSchema
from tfspark.data.schema import OBJECT, SPARSE_FROM, STRING, BadValue, FieldSpec, Schema, shape_text
from tfspark.data.sparse_vectors import Vectors, is_vector


def arrow_to_blocks(schema: Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    """Converts batches that have one column for each of the schema's inputs."""
    start, specs = 0, schema.columns if isinstance(schema, RawSchema) else schema.specs
    for batch in batches:
        for part in _block_sized(specs, batch):
            encode = partial(_block_of, schema, part, start)
            yield from encode_rows(schema, encode, np.arange(start, start + part.num_rows))
            start += part.num_rows


def _block_of(schema: Schema, batch: pa.RecordBatch, start: int, indices: np.ndarray) -> Block:
    """The records at ``indices``, of a batch whose first has the index ``start``."""
    if len(indices) < batch.num_rows:
        batch = batch.take(indices - start)
    if isinstance(schema, RawSchema):
        return _raw_block(schema, batch)
    return encode_block(_encode, schema.specs, batch.columns, 0)


def _block_sized(specs: Sequence[FieldSpec], batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Slices a batch to about ``BLOCK_BYTES``, counting the vectors that will be made dense."""
    size = batch.nbytes
    for spec, array in zip(specs, batch.columns, strict=True):
        if is_vector(array):
            sizes = array.field("size").fill_null(0).to_numpy()
            size += 4 * int((sizes[sizes < SPARSE_FROM] if spec.is_sparse else sizes).sum())
    parts = min(batch.num_rows, math.ceil(size / BLOCK_BYTES) or 1)
    for start, end in pairwise(np.linspace(0, batch.num_rows, parts + 1).astype(int).tolist()):
        yield batch.slice(start, end - start)


def _is_list(array: pa.Array) -> bool:
    return pa.types.is_list(array.type) or pa.types.is_large_list(array.type)


def _raw_block(schema: RawSchema, batch: pa.RecordBatch) -> Block:
    cells: dict[int, dict[int, Any]] = {}  # by row, then by column
    tensors = []
    for number, (spec, array) in enumerate(zip(schema.columns, batch.columns, strict=True)):
        if spec.dtype == OBJECT:
            is_python = np.ones(len(array), bool)
        else:
            is_python = _is_irregular(array)
            tensors.append((array, is_python))
        rows = np.flatnonzero(is_python).tolist()
        values = _cells(spec, array, rows, schema.zone)
        for row, value in zip(rows, values, strict=True):
            cells.setdefault(row, {})[number] = value
    block = encode_block(_encode_regular, schema.specs[:-1], tensors, 0)
    pickled = [pickle.dumps(cells[row]) if row in cells else b"" for row in range(len(batch))]
    return Block.of(
        schema.specs, [*block.batch.columns, to_arrow(PYTHON_CELLS, len(batch), pickled)]
    )


def _is_irregular(array: pa.Array) -> np.ndarray:
    """Returns a mask of the rows that are no tensor, for a null or lists of unequal lengths."""
    irregular = array.is_null().to_numpy(False).copy()
    if is_vector(array):
        return irregular
    rows = np.arange(len(array))  # of the items at this depth
    while _is_list(array):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        irregular[rows[1:][(np.diff(rows) == 0) & (np.diff(lengths) != 0)]] = True
        rows, array = np.repeat(rows, lengths), array.flatten()
        for part in array.flatten() if pa.types.is_struct(array.type) else [array]:
            if part.null_count:
                irregular[rows[part.is_null().to_numpy(False)]] = True
    return irregular


def _cells(spec: FieldSpec, array: pa.Array, rows: list[int], zone: tzinfo) -> list[Any]:
    """Returns these rows as Python values."""
    if not rows:
        return []
    try:
        values = python_values(array.take(rows), zone)
    except OverflowError:
        if len(rows) > 1:  # to find the row
            return [_cells(spec, array, [row], zone)[0] for row in rows]
        raise BadRecord(
            rows[0],
            f"the column {spec.name!r} holds a date outside the years 1 to 9999, which Python "
            "cannot hold; replace it with a null, or convert the column to a number",
        ) from None
    if spec.struct_fields:
        return [_structs_as_lists(value, spec.struct_fields) for value in values]
    return values


def _structs_as_lists(value: Any, fields: tuple[str, ...]) -> Any:
    """Lays out an array of structs that holds a null as it would be without one."""
    if isinstance(value, dict):
        items = list(value.values())
        return [items[number] for number in _field_order(fields, list(value))]
    if isinstance(value, list):
        return [_structs_as_lists(item, fields) for item in value]
    return value


def _encode_regular(spec: FieldSpec, column: tuple[pa.Array, np.ndarray]) -> pa.Array:
    """Encodes an array, with zeros in the rows that the mask beside it marks."""
    array, is_python = column
    if not is_python.any():
        return _encode(spec, array)
    shape = [size or 0 for size in spec.shape]
    count = math.prod(shape)
    zeros = [b""] * count if spec.dtype == STRING else np.zeros(count, spec.storage)
    parts, regular = [to_arrow(spec, 1, zeros, [shape])], np.flatnonzero(~is_python)
    if len(regular):
        try:
            parts.append(_encode(spec, array.take(regular)))
        except BadValue as error:
            error.row = int(regular[error.row])
            raise
    return pa.concat_arrays(parts).take(np.where(is_python, 0, np.cumsum(~is_python)))


def _encode(spec: FieldSpec, array: pa.Array) -> pa.Array:
    if _is_plain_scalar(spec, array):
        return to_arrow(spec, len(array), _elements(spec, array, np.broadcast_to(1, len(array))))
    if is_vector(array):
        _refuse_nulls(spec, array, np.ones(len(array), np.int64))
        vectors = Vectors.of(spec, array)
        if spec.is_sparse:
            _declared_shapes(spec, vectors.sizes[:, None])
            return vectors.encoded(spec)
        array = vectors.dense(spec)
    shapes = np.empty((len(array), 0), np.int64)
    while True:
        counts = shapes.prod(axis=1)  # of the items that each row has at this depth
        _refuse_nulls(spec, array, counts, is_in_list=shapes.shape[1] > 0)
        if not _is_list(array):
            break
        shapes = np.column_stack([shapes, _common_lengths(spec, array, counts)])
        array = array.flatten()
    is_struct = pa.types.is_struct(array.type)
    if is_struct:
        shapes = np.column_stack([shapes, np.full(len(shapes), array.type.num_fields)])
    shapes = _declared_shapes(spec, shapes)
    elements = (_struct_elements if is_struct else _elements)(spec, array, counts)
    return to_arrow(spec, len(shapes), elements, shapes)


def _is_plain_scalar(spec: FieldSpec, array: pa.Array) -> bool:
    """Whether each row is one value of an input that takes one, so that no shape needs a check."""
    return not (spec.varies or array.null_count or array.type.num_fields) and spec.size == 1


def _elements(spec: FieldSpec, array: pa.Array, counts: np.ndarray) -> Any:
    if spec.dtype == STRING:
        return pa.concat_arrays([array.cast(pa.large_binary())])  # a copy, and so no slice
    return cast_numbers(spec, _numbers(spec, array), counts)


def _struct_elements(spec: FieldSpec, structs: pa.StructArray, counts: np.ndarray) -> Any:
    """Returns the fields of each struct in turn. Each is cast straight to the input's type."""
    fields = structs.flatten()
    parts = []
    for number in _field_order(spec.struct_fields, structs.type.names):
        _refuse_nulls(spec, fields[number], counts, is_in_list=True)
        parts.append(_elements(spec, fields[number], counts))
    if spec.dtype != STRING:
        return np.stack(parts, axis=1).reshape(-1)
    order = np.arange(len(parts) * len(structs)).reshape(len(parts), -1).T.reshape(-1)
    return pa.concat_arrays(parts).take(order)


def _field_order(wanted: tuple[str, ...], found: list[str]) -> Iterable[int]:
    """A model gets the fields in the order in which it was trained on them."""
    if not wanted or list(wanted) == found:
        return range(len(found))
    pairs = match_names(list(map(named, found)), list(map(named, wanted)))
    return [pairs[number] for number in range(len(wanted))]


def _refuse_nulls(
    spec: FieldSpec, array: pa.Array, counts: np.ndarray, is_in_list: bool = False
) -> None:
    if not array.null_count:
        return
    row = row_of(int(array.is_null().to_numpy(False).argmax()), counts)
    if is_in_list:
        remedy = (
            "replace it in a transform=, which gets None for it, or with F.transform and "
            "F.coalesce, or drop those rows with F.exists"
        )
        raise BadValue(spec, "a list in its column holds a null", remedy, row)
    fill = "F.coalesce" if spec.shape else "df.fillna"  # which passes over arrays and vectors
    remedy = f"fill the nulls or drop those rows, as {fill} and df.dropna do"
    raise BadValue(spec, "its column holds a null", remedy, row)


def _common_lengths(spec: FieldSpec, lists: pa.Array, counts: np.ndarray) -> np.ndarray:
    """Returns the length that each row's lists share. Row ``n`` has ``counts[n]`` lists."""
    lengths = pc.list_value_length(lists).to_numpy()
    common = np.zeros(len(counts), np.int64)
    common[counts > 0] = lengths[(np.cumsum(counts) - counts)[counts > 0]]
    differs = lengths != np.repeat(common, counts)
    if differs.any():
        row = row_of(int(differs.argmax()), counts)
        raise BadValue(spec, "it holds lists of unequal lengths", "pad them", row)
    return common


def _declared_shapes(spec: FieldSpec, found: np.ndarray) -> np.ndarray:
    """Returns each row's shape at the declared rank. A flat array may fill any shape."""
    fixed = np.array([size is not None for size in spec.shape], bool)
    declared = np.array([size or 0 for size in spec.shape], np.int64)
    if found.shape[1] == len(spec.shape):
        is_seen = np.cumsum(found == 0, axis=1) - (found == 0) == 0  # not within an empty list
        is_wrong = ((found != declared) & fixed & is_seen).any(axis=1)
        shapes = np.where(fixed, declared, found)
    else:
        sizes, unit = found.prod(axis=1), int(declared[fixed].prod())
        shapes = np.where(fixed, declared, (sizes // max(unit, 1))[:, None])
        is_wrong = shapes.prod(axis=1) != sizes
    if is_wrong.any():
        row = int(is_wrong.argmax())
        remedy = "fix the row, or pass shapes= with None for a size that varies"
        raise BadValue(spec, f"it has shape {shape_text(found[row].tolist())}", remedy, row)
    return shapes


def _numbers(spec: FieldSpec, array: pa.Array) -> np.ndarray:
    if len(array) and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        kind = "f" if pa.types.is_floating(array.type) else str(array.type)[0]  # int or uint
        # ``to_numpy`` would import pandas.
        numbers = np.frombuffer(
            array.buffers()[1], f"{kind}{array.type.byte_width}", array.offset + len(array)
        )
        return numbers[array.offset :]
    if not pa.types.is_decimal(array.type):
        return array.to_numpy(False)
    if spec.storage.kind in "fc" and array.type.scale > 0:
        return array.cast(pa.string()).cast(pa.float64()).to_numpy()  # rounds correctly
    try:
        return array.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return np.array(array.to_pylist(), object)  # for ``cast_numbers`` to check one by one
