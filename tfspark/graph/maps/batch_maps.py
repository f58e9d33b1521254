"""Finds out whether a map that was written for batches can run on one record at a time.

The axis rules find statistics of a batch, even those that matter only for a rare record. Such maps
also call ragged, string and image ops that have no rule. So the map is then tried on some records,
and must give each what it gives that record alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.graph.maps.batch_statistics import PRIME, combines_records
from tfspark.graph.maps.stages import Map, Record

RECORDS = 64  # to try it on, or one batch if that has more
_DRAWS, _NEIGHBOURS = 32, 4  # a random map may mix records only now and then
_KEYS = tf.TensorSpec([2], tf.int64)

_Parts = list[np.ndarray]
_Run = Callable[[_Parts, int], _Parts]


class NeedsBatches(Exception):
    """Its text says what the map does."""


_MIXES = "gives a record a result that depends on the rest of its batch"


def for_records(
    function: Map, records: Iterable[Any], size: int, pad_values: Sequence[Any] | None
) -> tuple[Map, tuple[Any, ...] | None]:
    """Return the map as a stage of one record, and what it pads each of its outputs with.

    Its batches have ``size`` records, which ``pad_values`` pad.
    """
    given = [[np.asarray(part.numpy(), _dtype(part)) for part in record] for record in records]
    if not given:
        raise NeedsBatches("has no records to be tried on")
    run, first = _runner(function), given[0]
    pad_values = pad_values or [None] * len(first)
    rows = next((rows for rows in (1, size) if _takes(run, first, rows)), 0)
    if not rows:
        raise NeedsBatches("does not return a row for each record")
    if _combines_records(function, first, PRIME if rows == 1 else rows):
        raise NeedsBatches(_MIXES)

    def alone(record: _Parts, key: int = 0) -> _Parts:
        return [part[0, ...] for part in run(_batch([record] * rows, pad_values), key)]

    try:
        if not function.is_random:
            return replace(function, rows=rows), _compare(run, alone, given, size, rows, pad_values)
        _perturb(run, alone, given, max(rows, min(size, _NEIGHBOURS)))
    except (tf.errors.OpError, ValueError):
        raise NeedsBatches("fails on the records that it was tried on, alone or together") from None
    return replace(function, rows=rows), None


def _combines_records(function: Map, record: _Parts, rows: int) -> bool:
    specs = zip(record, tf.nest.flatten(function.input_spec), strict=True)
    batch = [tf.TensorSpec([rows, *part.shape], spec.dtype) for part, spec in specs]
    graph = _traceable(function).get_concrete_function(batch, _KEYS).graph
    return combines_records(graph.inputs[: len(batch)], graph.outputs, rows)


def _compare(
    run: _Run,
    alone: Callable[[_Parts], _Parts],
    given: Sequence[_Parts],
    size: int,
    rows: int,
    pad_values: Sequence[Any],
) -> tuple[Any, ...] | None:
    """Each batch's result must be its records' own results, padded with one value."""
    paddings: list[set[Any]] = []
    for start in range(0, len(given), size):
        records = given[start : start + size]
        records = [records[n % len(records)] for n in range(max(rows, len(records)))]
        whole = run(_batch(records, pad_values), 0)
        paddings = paddings or [set() for _ in whole]
        for row, record in enumerate(records[:RECORDS]):
            for together, own, padding in zip(whole, alone(record), paddings, strict=True):
                is_own = np.zeros(together.shape[1:], bool)
                is_own[inside := _corner(own)] = True
                if len(together) != len(records) or not _agree(together[row, ...][inside], own):
                    raise NeedsBatches(_MIXES)
                padding.update(np.unique(together[row, ...][~is_own]).tolist())
    if any(len(padding) > 1 for padding in paddings):
        raise NeedsBatches(_MIXES)
    return tuple(next(iter(each), None) for each in paddings) if any(paddings) else None


def _perturb(run: _Run, alone: Callable[..., _Parts], given: Sequence[_Parts], size: int) -> None:
    """With the same draws, a row's result must not change when the other rows do."""
    if len({tuple(part.shape for part in record) for record in given}) > 1:
        raise NeedsBatches("is random, and sees padding")
    unpadded = [None] * len(given[0])
    shapes = [part.shape for part in alone(given[0])]
    for key in range(_DRAWS):
        row = key % size
        records = [given[(key + n * max(1, len(given) // size)) % len(given)] for n in range(size)]
        among_others = run(_batch(records, unpadded), key)
        among_copies = run(_batch([records[row]] * size, unpadded), key)
        for one, other, shape in zip(among_others, among_copies, shapes, strict=True):
            if one.shape != (size, *shape):
                raise NeedsBatches("draws a shape for the whole batch")
            if not _agree(one[row, ...], other[row, ...]):
                raise NeedsBatches(_MIXES)


def _traceable(function: Map) -> Any:
    return tf.function(lambda parts, keys: function.call(parts, Record(keys)), autograph=False)


def _runner(function: Map) -> _Run:
    def run(batch: _Parts, key: int) -> _Parts:
        parts = list(map(tf.constant, batch, dtypes))
        open_sizes = [
            tf.TensorSpec([len(p), *s.shape[1:]], p.dtype)
            for p, s in zip(parts, specs, strict=True)
        ]
        traced = call.get_concrete_function(open_sizes, _KEYS)
        outputs = traced(parts, tf.constant([key, key], tf.int64))
        return [np.asarray(each.numpy(), _dtype(each)) for each in outputs]

    call, specs = _traceable(function), tf.nest.flatten(function.input_spec)
    dtypes = [spec.dtype for spec in specs]
    return run


def _takes(run: _Run, record: _Parts, rows: int) -> bool:
    try:
        outputs = run(_batch([record] * rows, [None] * len(record)), 0)
    except (tf.errors.OpError, ValueError):
        return False
    return all(each.shape[:1] == (rows,) for each in outputs)


def _batch(records: Sequence[_Parts], pad_values: Sequence[Any]) -> _Parts:
    batch = []
    for parts, value in zip(zip(*records, strict=True), pad_values, strict=True):
        shape = np.max([part.shape for part in parts], axis=0).astype(int)
        value = value or (b"" if parts[0].dtype == object else 0)
        batch.append(np.full((len(parts), *shape), value, parts[0].dtype))
        for row, part in enumerate(parts):
            batch[-1][row, ...][_corner(part)] = part
    return batch


def _corner(part: np.ndarray) -> Any:
    """The index of a part within its padded form."""
    return (*map(slice, part.shape), ...)


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or one.dtype.kind not in "fc":
        return np.array_equal(one, other)
    # Kernels sum in another order for another batch size.
    tolerance = 100 * np.finfo(one.dtype).eps * np.abs(np.nan_to_num(other)).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)


def _dtype(tensor: tf.Tensor) -> Any:
    return tensor.dtype.as_numpy_dtype
