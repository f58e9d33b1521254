"""A worker's records on local disk: appended as they arrive, then read a batch at a time.

The inputs of a fixed size share one file, record by record, so that one read fetches them all.
So do the inputs of a fixed number of strings, whose lengths are in that table. Every other input
has files for its values, its shapes and its strings' lengths. A sparse input is stored as its
parts. These are not Arrow IPC files, since a gather across the record batches of one is many times
slower. With a ``key``, every file is encrypted.
"""

import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from tfspark.data.blocks import Block
from tfspark.data.bucket_sampler import Sampler
from tfspark.data.column import (
    Column,
    SparseColumn,
    offsets,
    ranges,
    sparse_parts,
    split_strings,
    string_parts,
    take_strings,
    wrap_numbers,
    wrap_strings,
)
from tfspark.data.schema import STRING, FieldSpec
from tfspark.data.shard_cipher import FileCipher

# Indexing a memory map is fastest, but every page that it touches stays in the process's resident
# set, by which YARN kills containers. So a shard indexes at most this much, and reads the rest.
_RESIDENT_BYTES = 256 << 20
_SMALL_ROW_BYTES = 2048
_LENGTHS = "lengths"  # the table's field for those of a record's strings
_READ_BYTES = 1 << 30  # Linux cuts a read short at 2 GB


def append(folder: Path, split: str, indices: np.ndarray, block: Block, key: bytes = b"") -> None:
    columns = [part for column in block.columns for part in column.parts]
    row_type = _row_type([column.spec for column in columns])
    table, fixed = np.zeros(block.rows, row_type), row_type.names or ()
    arrays: dict[str, np.ndarray] = {"indices": indices.astype(np.int64, copy=False)}
    for number, column in enumerate(columns):
        if str(number) in fixed:
            table[str(number)] = column.values.reshape(block.rows, *column.spec.shape)
        elif not _is_fixed_text(column.spec):
            arrays[f"{number}.values"], arrays[f"{number}.dims"] = column.values, column.dims
            arrays[f"{number}.lengths"] = np.diff(column.string_offsets)
    if texts := [column for column in columns if _is_fixed_text(column.spec)]:
        ends, arrays["texts.values"] = _by_record(texts, block.rows)
        table[_LENGTHS] = lengths = np.diff(ends).reshape(block.rows, -1)
        arrays["texts.lengths"] = lengths.sum(axis=1)
    if fixed:
        arrays["table.values"] = table.view(np.uint8)
    for name, array in arrays.items():
        if array.size:
            with open(path := folder / f"{split}.{name}", "ab") as file:
                content = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data]
                file.writelines(
                    FileCipher(key, path).apply(content, [file.tell()]) if key else content
                )


def _by_record(texts: Sequence[Column], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the bytes of these inputs' strings, one record after another."""
    if len(texts) == 1:
        return texts[0].string_offsets, texts[0].values
    joined = pa.concat_arrays([wrap_strings(each.string_offsets, each.values) for each in texts])
    sizes = [rows * each.spec.size for each in texts]
    places = np.split(np.arange(len(joined)), np.cumsum(sizes)[:-1])
    order = np.hstack([each.reshape(rows, -1) for each in places])
    return string_parts(joined.take(wrap_numbers(order, pa.int64())))


class Shard:
    """One worker's part of a split. It stays readable after its files are removed."""

    def __init__(
        self,
        folder: Path,
        split: str,
        specs: Sequence[FieldSpec],
        sampler: Sampler,
        rank: int,
        key: bytes = b"",
    ) -> None:
        self.sampler, self._rank = sampler, rank

        def load(name: str, dtype: DTypeLike = np.int64, is_shuffled: bool = False) -> np.ndarray:
            mapped = _map(path := folder / f"{split}.{name}", dtype, is_shuffled)
            if not (key and mapped.size):
                return mapped
            return _Reader(path, mapped.dtype, key).read(np.array([0]), np.array([len(mapped)]))

        self._by_index = np.argsort(load("indices"))
        parts = [part for s in specs for part in (sparse_parts(s) if s.is_sparse else [s])]
        row_type, room = _row_type(parts), _RESIDENT_BYTES

        def open_values(name: object, dtype: np.dtype) -> tuple[np.ndarray, _Reader | None]:
            nonlocal room
            path = folder / f"{split}.{name}.values"
            values = _map(path, dtype)
            if values.nbytes > room:  # the map then gives only the shape and the type
                return values, _Reader(path, dtype, key)
            room -= values.nbytes
            return load(f"{name}.values", dtype, sampler.seed is not None), None

        table = _Table(*open_values("table", row_type))
        texts = _Texts(table, offsets(load("texts.lengths")), *open_values("texts", np.dtype("u1")))
        columns: list[Column] = []
        first_text = 0
        for number, spec in enumerate(parts):
            dims = load(f"{number}.dims")
            ends = offsets(load(f"{number}.lengths"))
            if (field := str(number)) in (row_type.names or ()):
                column: Column = _TableColumn(spec, table.rows[field], dims, ends, field, table)
            elif _is_fixed_text(spec):
                own = slice(first_text, first_text := first_text + spec.size)
                column = _TextColumn(spec, texts.content, dims, ends, own, texts)
            else:
                values, reader = open_values(number, spec.storage)
                column = _FileColumn(spec, values, dims, ends, reader)
            columns.append(column)
        rest = iter(columns)
        self.columns = [
            SparseColumn.joining(spec, *islice(rest, 3)) if spec.is_sparse else next(rest)
            for spec in specs
        ]

    def epoch(self, number: int, first_step: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yields, for each step, the whole batch's size and this worker's rows of ``columns``.

        A worker may have no rows in a step.
        """
        order = self._by_index[self.sampler.epoch_order(self._rank, number)]
        for batch_rows, span in islice(self.sampler.schedule(self._rank, number), first_step, None):
            yield batch_rows, order[span]


class _Reader:
    """Reads items of a file by system calls, which leave no page of it resident in the process."""

    def __init__(self, path: Path, dtype: np.dtype, key: bytes) -> None:
        self._cipher = FileCipher(key, path) if key else None
        self._descriptor, self._dtype = os.open(path, os.O_RDONLY), dtype
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Reads and joins these ranges of items. Adjacent ranges take one system call."""
        starts, ends = starts * self._dtype.itemsize, ends * self._dtype.itemsize
        is_first = np.ones(len(starts), bool)
        is_first[1:] = (starts[1:] != ends[:-1]) | (np.diff(ends // _READ_BYTES) != 0)
        starts, ends = starts[is_first], ends[np.roll(is_first, -1)]
        parts = map(os.pread, repeat(self._descriptor), (ends - starts).tolist(), starts.tolist())
        clear = parts if self._cipher is None else self._cipher.apply(parts, starts.tolist())
        return np.frombuffer(bytearray().join(clear), self._dtype)


class _Table:
    """The inputs of a fixed size, with a row for each record."""

    def __init__(self, rows: np.ndarray, reader: _Reader | None) -> None:
        self.rows, self._reader = rows, reader
        self._latest = b"", rows[:0]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Gathers whole rows, and keeps them for the table's other inputs."""
        wanted, latest = rows.astype(np.int64, copy=False).tobytes(), self._latest
        if wanted != latest[0]:
            if self._reader is not None:
                found = self._reader.read(rows, rows + 1)
            else:  # NumPy copies an opaque item at once, but a structure field by field
                found = self.rows.view(f"V{self.rows.itemsize}").take(rows).view(self.rows.dtype)
            self._latest = latest = wanted, found
        return latest[1]

    def field(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Returns a new flat array. In large rows, copying costs more than finding them."""
        cells = self.rows[name]
        if self._reader is None and cells.size and self.rows.itemsize > _SMALL_ROW_BYTES:
            flat = cells.reshape(len(cells), -1)
            return flat.view(f"V{flat[0].nbytes}")[:, 0][rows].view(cells.dtype)
        return self.take(rows)[name].flatten()


@dataclass(frozen=True)
class _TableColumn(Column):
    """One field of the table of fixed-size inputs. Its values have a row for each record."""

    field: str
    table: _Table

    def elements(self, rows: np.ndarray) -> np.ndarray:
        return self.table.field(self.field, rows)


class _Texts:
    """The inputs of a fixed number of strings. ``ends`` are the offsets of the records."""

    def __init__(
        self, table: _Table, ends: np.ndarray, content: np.ndarray, reader: _Reader | None
    ) -> None:
        self._table, self._ends, self.content, self._reader = table, ends, content, reader
        self._latest: tuple[bytes | None, np.ndarray] = None, np.empty(0, object)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns a row of ``bytes`` for each record, and keeps those for the other inputs."""
        wanted, latest = rows.astype(np.int64, copy=False).tobytes(), self._latest
        if wanted != latest[0]:
            if self._reader is None:
                content = take_strings(self._ends, self.content, rows)
            else:
                content = self._reader.read(self._ends[rows], self._ends[rows + 1])
            strings = split_strings(content, self._table.field(_LENGTHS, rows))
            width = self._table.rows.dtype[_LENGTHS].shape[0]
            self._latest = latest = wanted, strings.reshape(len(rows), width)
        return latest[1]


@dataclass(frozen=True)
class _TextColumn(Column):
    """The strings at ``own`` among those of each record."""

    own: slice
    texts: _Texts

    def elements(self, rows: np.ndarray) -> np.ndarray:
        return self.texts.take(rows)[:, self.own].flatten()


@dataclass(frozen=True)
class _FileColumn(Column):
    """An input whose shape varies. ``reader`` is set if it is too large to index."""

    reader: _Reader | None

    def elements(self, rows: np.ndarray) -> np.ndarray:
        if self.reader is None:
            return super().elements(rows)
        starts, ends = self._bounds(rows)
        if self.spec.dtype != STRING:
            return self.reader.read(starts, ends)
        bounds, index = self.string_offsets, ranges(starts, ends)
        joined = self.reader.read(bounds[starts], bounds[ends])
        return split_strings(joined, bounds[index + 1] - bounds[index])


def _is_fixed_text(spec: FieldSpec) -> bool:
    return spec.dtype == STRING and all(spec.shape)


def _row_type(specs: Sequence[FieldSpec]) -> np.dtype:
    """Returns a structured dtype with a field for each fixed-size input, named by its number."""
    fields = [
        (str(index), spec.dtype, spec.shape)
        for index, spec in enumerate(specs)
        if spec.dtype != STRING and all(spec.shape)
    ]
    if strings := sum(spec.size for spec in specs if _is_fixed_text(spec)):
        fields.append((_LENGTHS, "int32", (strings,)))
    return np.dtype(fields, align=True)


def _map(path: Path, dtype: DTypeLike = np.int64, is_shuffled: bool = False) -> np.ndarray:
    if not path.exists() or not path.stat().st_size:
        return np.empty(0, dtype)
    mapped = np.memmap(path, dtype, "r")
    if is_shuffled:  # otherwise the kernel reads far ahead of each record that is not in its cache
        mapped.base.madvise(mmap.MADV_RANDOM)  # type: ignore[union-attr]
    return np.asarray(mapped)
