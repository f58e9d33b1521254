"""The names, shapes, types and nesting of a record's inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from tfspark.data.bad_records import LeftOut
from tfspark.data.limits import MOST_DEPTH, TOO_DEEP

STRING = "string"
OBJECT = "object"  # a column that is no tensor, such as dates; only a transform can read it
SPARSE_FROM = 1 << 10  # a shorter vector takes little room, and is gathered faster, if it is dense


class Split(StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"


class Part(IntEnum):
    """The forms in which a graph can be fed an input. Each has a row for each record."""

    DENSE = 0
    SHAPES = 1  # without the padding, for a ragged tensor
    PLACES = 2  # of the elements that are not zero, padded with -1, for a sparse tensor
    NONZEROS = 3  # those elements

    def number(self, field: int, fields: int) -> int:
        """The number of this part of one field among so many. Saved Spark ML stages hold these."""
        return self * fields + field


def shape_text(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class FieldSpec:
    """One input of one record. ``None`` in the shape is a length that varies."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str  # a NumPy name, STRING or OBJECT
    is_text: bool = field(default=False, compare=False)  # a transform gets ``str``, not ``bytes``
    is_named: bool = field(default=True, compare=False)  # False if tfspark made the name up
    columns: tuple[str, ...] = field(default=(), compare=False)  # if made from a pandas DataFrame
    struct_fields: tuple[str, ...] = field(default=(), compare=False)  # along the last axis
    is_ml_vector: bool = field(default=False, compare=False)  # from such a column of a DataFrame
    is_narrowed: bool = field(default=False, compare=False)  # doubles that are float32 by default
    is_widened: bool = field(default=False, compare=False)  # such doubles, asked for as float64
    pad_value: Any = field(default=None, compare=False)  # None unless the user has stated one

    def as_float32(self) -> "FieldSpec":
        """Doubles become float32, as everywhere in TensorFlow, unless a model asks for them."""
        return replace(self, dtype="float32", is_narrowed=True) if self.dtype == "float64" else self

    def padded_with(self, value: Any) -> "FieldSpec":
        return self if value is None else replace(self, pad_value=value)

    def covering(self, other: "FieldSpec") -> "FieldSpec":
        """Each size that differs in ``other``, which has the same rank, varies in the result."""
        sizes = zip(self.shape, other.shape, strict=True)
        return replace(self, shape=tuple(own if own == its else None for own, its in sizes))

    @property
    def padding(self) -> Any:
        """What fills a batch where a record is shorter than the longest."""
        if self.pad_value is not None:
            return self.pad_value
        return b"" if self.dtype == STRING else self.storage.type(0)

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def is_numeric_vector(self) -> bool:
        return len(self.shape) == 1 and self.dtype not in (STRING, OBJECT)

    @property
    def is_sparse(self) -> bool:
        """Whether it is stored so that a sparse vector's zeros take no room."""
        if not self.is_numeric_vector:
            return False
        return self.is_ml_vector if self.varies else self.size >= SPARSE_FROM

    @property
    def size(self) -> int:
        """The number of elements in a record, where the shape is fixed."""
        return math.prod(self.shape)  # type: ignore[arg-type]

    @property
    def storage(self) -> np.dtype:
        """The type of the stored values: strings are stored as their bytes."""
        return np.dtype(np.uint8 if self.dtype == STRING else self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} {shape_text(self.shape)}"


def unused_name(name: str, taken: set[str]) -> str:
    """Returns ``name``, numbered if it is taken, and adds the result to ``taken``."""
    candidates = [name, *(f"{name}_{number + 1}" for number in range(len(taken)))]
    free = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(free)
    return free


class BadValue(Exception):
    """A record does not hold what ``spec`` declares. ``found`` says what it holds."""

    def __init__(self, spec: FieldSpec, found: str, remedy: str, row: int = 0) -> None:
        super().__init__(f"input {spec.name!r} is declared {spec}, but {found}; {remedy}")
        self.row = row  # among the records being converted together


@dataclass(frozen=True)
class Schema:
    """Where a record holds each input: ``tree`` is lists, tuples and dicts of ``FieldSpec``.

    A list at the top is the ``names=`` style. A tuple is ``(features, labels)`` or ``(features,)``.
    A dict is a record of named inputs.
    """

    tree: Any
    #: Set while records are converted, to take those that do not fit.
    left_out: LeftOut = field(default_factory=LeftOut, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (names := self.names):
            raise ValueError("a dataset needs at least one input")
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two inputs are named {name!r}; give each its own name")
        if deep := [spec.name for spec in self.specs if len(spec.shape) > MOST_DEPTH]:
            raise ValueError(f"the shape of the input {deep[0]!r} {TOO_DEEP}; flatten it")

    @cached_property
    def specs(self) -> list[FieldSpec]:
        return [spec for _, spec in leaves(self.tree)]

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.specs]

    @property
    def nested_names(self) -> Any:
        return self.map(lambda spec: spec.name)

    @property
    def has_dicts(self) -> bool:
        return _has_dicts(self.tree)

    def map(self, convert: Callable[[FieldSpec], Any], sequence: type | None = None) -> Any:
        """Converts each spec. ``sequence`` replaces the types of the tree's lists and tuples."""
        return _map(self.tree, convert, sequence)

    def with_specs(self, specs: Iterable[FieldSpec]) -> "Schema":
        return Schema(self.nest(specs))

    def with_doubles(self, names: Collection[str] | None = None) -> "Schema":
        """Returns the schema with these inputs, by default all narrowed ones, as float64."""

        def widen(spec: FieldSpec) -> FieldSpec:
            if not (spec.is_narrowed if names is None else spec.name in names):
                return spec
            return replace(spec, dtype="float64", is_narrowed=False, is_widened=True)

        return Schema(self.map(widen))

    def values(self, record: Any) -> list[Any]:
        """Returns the record's value for each of ``specs``. Undeclared fields are ignored."""
        return self.parts([record] if self._is_bare(record) else record)

    def parts(self, structure: Any) -> list[Any]:
        """Flattens a structure that is nested as ``tree`` is."""
        found: list[Any] = []
        _collect(self.tree, structure, found)
        return found

    def nest(self, parts: Iterable[Any]) -> Any:
        """Nests a flat sequence as ``tree`` is; the inverse of ``parts``."""
        remaining = iter(parts)
        return self.map(lambda _: next(remaining))

    def _is_bare(self, record: Any) -> bool:
        """Whether the record is the only declared part itself, with nothing around it."""
        if len(self.tree) > 1 or isinstance(self.tree, dict):
            return False
        part = self.tree[0]
        if isinstance(self.tree, list):
            return not isinstance(record, list | tuple | Mapping)
        if isinstance(part, FieldSpec):
            return not isinstance(record, tuple)
        return type(record) is not tuple or (isinstance(part, list) and len(record) == len(part))


def field_names(value: Any) -> Sequence[str] | None:
    """Returns the field names of a Row or a named tuple, and otherwise None."""
    if type(value) in (tuple, list):
        return None
    return getattr(value, "__fields__", None) or getattr(value, "_fields", None)


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], FieldSpec]]:
    """Yields each spec after the keys and the indices that lead to it."""
    if isinstance(tree, FieldSpec):
        yield path, tree
        return
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(part, (*path, key))


def _has_dicts(tree: Any) -> bool:
    return isinstance(tree, dict) or (isinstance(tree, list | tuple) and any(map(_has_dicts, tree)))


def _map(tree: Any, convert: Callable[[FieldSpec], Any], sequence: type | None) -> Any:
    if isinstance(tree, FieldSpec):
        return convert(tree)
    if isinstance(tree, dict):
        return {key: _map(part, convert, sequence) for key, part in tree.items()}
    return (sequence or type(tree))(_map(part, convert, sequence) for part in tree)


def _collect(tree: Any, value: Any, found: list[Any]) -> None:
    if isinstance(tree, FieldSpec):
        found.append(value)
        return
    fields = field_names(value)
    if isinstance(tree, dict):
        keyed = tree
    elif (fields or isinstance(value, Mapping)) and _named_in(tree, fields or value):
        keyed = {spec.name: spec for spec in tree}
    else:
        keyed = dict(enumerate(tree))
        if fields:
            _refuse_some_names(tree, fields)
    if fields and not isinstance(next(iter(keyed)), int):
        value = dict(zip(fields, value, strict=True))
    for key, part in keyed.items():
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            held = value[key]
        except (LookupError, TypeError):
            raise _missing(next(leaves(part))[1], value) from None
        _collect(part, held, found)


def _named_in(tree: Sequence[Any], names: Any) -> bool:
    """Whether to match specs by name: always for a dict, and for a Row that has all the names."""
    if not all(isinstance(spec, FieldSpec) for spec in tree):
        return False
    return isinstance(names, Mapping) or all(spec.name in names for spec in tree)


def _refuse_some_names(tree: Sequence[Any], fields: Sequence[str]) -> None:
    """A Row is read wholly by name or wholly by position. A made-up name may agree by chance."""
    named = [part for part in tree if isinstance(part, FieldSpec) and part.is_named]
    lacking = [spec for spec in named if spec.name not in fields]
    for place, spec in enumerate(tree):
        if not isinstance(spec, FieldSpec) or spec.name not in fields:
            continue
        if fields.index(spec.name) != place or (spec.is_named and lacking):
            found = f"the record's fields {list(fields)} match only some of the inputs' names"
            remedy = "name all the fields as the inputs are named, or make the records tuples"
            raise BadValue(lacking[0] if lacking else spec, found, remedy)


def _missing(spec: FieldSpec, value: Any) -> BadValue:
    if value is None:
        held = "is null"
    elif isinstance(value, Mapping):
        held = f"has only the keys {list(value)}"
    elif isinstance(value, list | tuple):
        held = f"has only {len(value)} field{'' if len(value) == 1 else 's'}"
    else:
        held = f"is a single {type(value).__name__}"
    return BadValue(spec, f"it is missing: the record {held}", "give every record every input")
