"""Infers a schema from records: their nesting, and each input's shape and type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Complex, Integral, Number, Real
from typing import Any

import numpy as np

from tfspark.data.column import Column
from tfspark.data.limits import TOO_DEEP, is_too_deep
from tfspark.data.schema import STRING, BadValue, FieldSpec, Schema, field_names, unused_name
from tfspark.errors import DataError

_USUAL = ("features", "labels")
_PLAIN = {bool, int, float, str, bytes}
_ONLY_EMPTY = (frozenset({0}),)


@dataclass(frozen=True)
class FieldStats:
    """The types and sizes observed in one input."""

    dtypes: frozenset[str] = frozenset()
    sizes: tuple[frozenset[int], ...] | None = None  # the least and the greatest, for each axis

    @classmethod
    def of_value(cls, value: Any) -> FieldStats:
        """An invalid value gives empty stats; the conversion to blocks reports it later."""
        if hasattr(value, "toArray") and hasattr(value, "indices"):  # Spark ML's SparseVector
            return cls(frozenset({"float64"}), (frozenset({value.size}),))
        if isinstance(value, str | bytes | bytearray):
            return cls(frozenset({STRING}), ())
        if value is None or is_too_deep(value):
            return cls()
        try:
            array = np.asarray(value.toArray() if hasattr(value, "toArray") else value)
        except ValueError:
            return cls()
        is_typed = array.size > 0 or array.dtype != np.float64  # NumPy's default for []
        dtype = _dtype_of(array) if is_typed else None
        return cls(frozenset([dtype] if dtype else []), tuple(frozenset({n}) for n in array.shape))

    @classmethod
    def of_column(cls, column: Column, rows: int) -> FieldStats:
        sizes, shapes = [], column.shapes(np.arange(rows if column.spec.varies else 1))
        for axis in range(shapes.shape[1]):
            seen = shapes[:, axis]
            sizes.append(frozenset({int(seen.min()), int(seen.max())} if len(seen) else ()))
            shapes = shapes[seen > 0]  # an empty list says nothing of the lists it might hold
        return cls(frozenset({column.spec.dtype}), tuple(sizes))

    def __or__(self, other: FieldStats) -> FieldStats:
        """Merges two stats. On a conflict the first wins, and conversion reports the other."""
        if self == other:
            return self
        ours, theirs = self.sizes, other.sizes
        if ours is None or theirs is None:
            sizes = theirs if ours is None else ours
        elif len(ours) == len(theirs):
            sizes = tuple(map(_extremes, ours, theirs))
        elif _ONLY_EMPTY in (ours, theirs) and ours and theirs:  # [] is zero rows of any width
            longer = max(ours, theirs, key=len)
            sizes = (_extremes(longer[0], frozenset({0})), *longer[1:])
        else:
            sizes = ours
        clash = self.dtypes and (STRING in self.dtypes) != (STRING in other.dtypes)
        return FieldStats(self.dtypes if clash else self.dtypes | other.dtypes, sizes)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(max(seen) or None if len(seen) == 1 else None for seen in self.sizes or ())

    @property
    def dtype(self) -> str:
        if STRING in self.dtypes:
            return STRING
        if not self.dtypes:
            return "float32"
        common = np.result_type(*self.dtypes)
        if common.kind == "f" and all(np.dtype(name).kind in "biu" for name in self.dtypes):
            return "uint64"  # with signed integers, which must then not be negative
        return common.name

    def narrow(self, spec: FieldSpec) -> FieldSpec:
        """Returns ``spec`` with each size that did not vary fixed."""
        return spec if self.sizes is None else replace(spec, shape=self.shape)

    def fits(self, spec: FieldSpec) -> bool:
        pairs = zip(spec.shape, self.sizes or (), strict=False)
        return self.dtypes <= {spec.dtype} and all(n is None or seen <= {n} for n, seen in pairs)


def merge_stats(
    field_stats: Iterable[tuple[FieldStats, ...]], inputs: int
) -> tuple[FieldStats, ...]:
    """Merges tuples that have the stats of each input. Empty tuples are skipped."""
    result = (FieldStats(),) * inputs
    for each in filter(None, field_stats):
        result = tuple(map(FieldStats.__or__, result, each))
    return result


def _extremes(some: frozenset[int], others: frozenset[int]) -> frozenset[int]:
    seen = some | others
    return frozenset({min(seen), max(seen)}) if seen else seen


def _dtype_of(array: np.ndarray) -> str | None:
    if array.dtype.kind in "biufc":
        return array.dtype.name
    if array.dtype.kind in "SUT":
        return STRING
    item = next((item for item in array.flat if item is not None), None)
    if isinstance(item, str | bytes | bytearray):
        return STRING
    if isinstance(item, Integral):
        return "float64" if any(isinstance(each, float) for each in array.flat) else "int64"
    if isinstance(item, Number):  # a Decimal is neither Real nor Complex
        return (
            "complex128" if isinstance(item, Complex) and not isinstance(item, Real) else "float64"
        )
    return None


def is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def is_nesting(value: Any) -> bool:
    """Whether a part of a record holds several inputs. A list of numbers or arrays is one."""
    if type(value) is list and set(map(type, value)) <= _PLAIN:
        return False  # the usual case, and far quicker than asking about each item
    if isinstance(value, Mapping) or (isinstance(value, tuple) and field_names(value)):
        return True
    if isinstance(value, tuple) and any(isinstance(item, np.ndarray) for item in value):
        return True
    return isinstance(value, list | tuple) and any(map(is_nesting, value))


def infer_structure(
    structure: Any, nests: Callable[[Any], bool] = is_container, usual: Sequence[str] = ()
) -> Schema:
    """Returns a schema nested as ``structure`` is, with names but no shapes or types yet.

    Keys and fields name their inputs. Others take the ``usual`` names if there are enough.
    """
    taken: set[str] = set()

    def build(part: Any, name: str, is_named: bool, is_top: bool = False) -> Any:
        if not (is_top or nests(part)):
            name = unused_name(name or f"input_{len(taken)}", taken)
            return FieldSpec(name, (), "float32", is_named=is_named)
        if not part:
            raise ValueError(f"an empty {type(part).__name__} holds no input; leave it out")
        if isinstance(part, Mapping):
            return {key: build(inner, str(key), True) for key, inner in part.items()}
        is_usual = is_top and len(part) <= len(usual)
        names = field_names(part) or (usual if is_usual else [""] * len(part))
        parts = map(build, part, names, [bool(field_names(part))] * len(part))
        return (tuple if isinstance(part, tuple) else list)(parts)

    return Schema(build(structure if is_container(structure) else (structure,), "", False, True))


@dataclass(frozen=True)
class RecordStats:
    """The nesting of some records, and the stats of each input."""

    schema: Schema
    field_stats: tuple[FieldStats, ...]

    @classmethod
    def of(
        cls, records: Iterable[Any], schema: Schema | None, is_given: bool
    ) -> RecordStats | None:
        """Returns None for no records. Unless ``is_given``, ``schema`` is only a first guess."""
        stats = None
        for record in records:
            if is_too_deep(record):
                raise DataError(f"a record {TOO_DEEP}; flatten it")
            if stats is None:
                if schema is None or not (is_given or _has_nesting_of(schema, record)):
                    schema = _record_structure(record)
                stats = cls(schema, (FieldStats(),) * len(schema.specs))
            if not (is_given or _has_nesting_of(stats.schema, record)):
                raise _nesting_error(stats.schema, record)
            try:
                seen = tuple(map(FieldStats.of_value, stats.schema.values(record)))
            except BadValue:
                continue  # conversion will name the record
            if seen != stats.field_stats:
                stats = cls(stats.schema, merge_stats([stats.field_stats, seen], len(seen)))
        return stats

    def __or__(self, other: RecordStats) -> RecordStats:
        if other.schema.nested_names != self.schema.nested_names:
            raise _nesting_error(self.schema, other.schema.nested_names)
        theirs = dict(zip(other.schema.names, other.field_stats, strict=True))
        aligned = tuple(theirs[name] for name in self.schema.names)
        return RecordStats(self.schema, merge_stats([self.field_stats, aligned], len(aligned)))

    def inferred(self) -> Schema:
        pairs = zip(self.schema.specs, self.field_stats, strict=True)
        specs = (replace(spec, shape=seen.shape, dtype=seen.dtype) for spec, seen in pairs)
        return self.schema.with_specs(spec.as_float32() for spec in specs)


def _record_structure(record: Any) -> Schema:
    try:
        return infer_structure((record,) if _is_one_input(record) else record, is_nesting, _USUAL)
    except ValueError as error:
        raise DataError(f"a record cannot be used: {error}") from None


def _is_one_input(record: Any) -> bool:
    """A list of plain values is one sequence, such as token ids; a tuple of them is fields."""
    if isinstance(record, list):
        return all(map(np.isscalar, record))
    return not is_container(record)


def _has_nesting_of(schema: Schema, record: Any) -> bool:
    tree = schema.tree
    if isinstance(tree, tuple) and len(tree) == 1 and not isinstance(record, tuple):
        is_one = _is_one_input(record)
        return is_one if isinstance(tree[0], FieldSpec) else _matches(tree[0], record)
    return _matches(tree, record)


def _matches(tree: Any, value: Any) -> bool:
    if isinstance(tree, FieldSpec):
        return not is_nesting(value)
    if isinstance(tree, dict):
        same_keys = isinstance(value, Mapping) and value.keys() == tree.keys()
        return same_keys and all(_matches(part, value[key]) for key, part in tree.items())
    same_length = isinstance(value, list | tuple) and len(value) == len(tree)
    return same_length and all(map(_matches, tree, value))


def _nesting_error(schema: Schema, record: Any) -> DataError:
    names, other = schema.nested_names, " ".join(repr(record).split())
    return DataError(
        f"the records are not all nested alike: one is {names!r:.120} and another {other:.120}; "
        "make them alike, or declare the inputs with features= and labels="
    )
