"""NumPy arrays on the driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from tfspark.data.blocks import BLOCK_BYTES, BadRecord, Block, to_blocks
from tfspark.data.coerce import cast_numbers
from tfspark.data.column import Column
from tfspark.data.options import Options
from tfspark.data.outline import is_container, outline
from tfspark.data.sighting import Sighting
from tfspark.data.sources.shared import Prepared, by_split, prepared, splits_of
from tfspark.data.sources.uploading import upload
from tfspark.data.spec import BadValue, InputSpec, Layout
from tfspark.data.split import Source
from tfspark.data.storage import PICKLED, to_pickled_blocks


def of_arrays(tensors: Any, val_tensors: Any, options: Options) -> Prepared:
    options.refuse_needless_declaration("without one, the arrays say what the inputs are")
    nesting = outline(tensors, _holds_arrays)
    given = {
        name: _arrays(argument, nesting, structure)
        for (name, structure), argument in zip(
            by_split(tensors, val_tensors).items(), ("tensors", "val_tensors"), strict=False
        )
    }
    specs = list(map(_spec, nesting.specs, zip(*given.values(), strict=True)))
    layout = Layout(nesting.nest(specs))

    def source(split: str, arrays: list[np.ndarray]) -> Source:
        if not options.transforms:
            return upload("array", split, _blocks(Layout(specs), arrays))
        rows = zip(*arrays, strict=True)
        records = map(layout.nest, rows) if is_container(tensors) else arrays[0]
        return upload("array", split, to_pickled_blocks(PICKLED, records))

    stored = PICKLED if options.transforms else layout
    return prepared(layout, splits_of(given, source, stored, options), options)


def _holds_arrays(part: Any) -> bool:
    """Whether a part nests arrays. A list that holds none is a slip, which ``_arrays`` names."""
    if isinstance(part, list | tuple):
        return any(hasattr(inner, "__array__") or _holds_arrays(inner) for inner in part)
    return isinstance(part, Mapping)


def _arrays(argument: str, nesting: Layout, structure: Any) -> list[np.ndarray]:
    structure = structure if is_container(structure) else (structure,)
    try:
        if len(outline(structure, _holds_arrays).specs) != len(nesting.specs):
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
    return arrays


def _spec(named: InputSpec, arrays: tuple[np.ndarray, ...]) -> InputSpec:
    """From the input's training and validation arrays. The first decides, as far as it can."""
    seen = reduce(Sighting.__or__, map(_sighting, arrays))
    own = _sighting(arrays[0])
    shape = seen.shape if arrays[0].dtype == object else arrays[0].shape[1:]
    return replace(named, shape=shape, dtype=own.dtype)


def _sighting(array: np.ndarray) -> Sighting:
    if array.dtype == object:  # the rows may differ in length
        return reduce(Sighting.__or__, map(Sighting.of_value, array), Sighting())
    return Sighting.of_value(np.empty(array.shape[1:], array.dtype))


def _blocks(flat: Layout, arrays: list[np.ndarray]) -> Iterator[Block]:
    pairs = list(zip(flat.specs, arrays, strict=True))
    if not all(
        type(array) is np.ndarray
        and array.dtype.kind in "biufc"
        and array.shape[1:] == spec.shape
        and spec.storage.name == spec.dtype
        for spec, array in pairs
    ):
        yield from to_blocks(flat, zip(*arrays, strict=True))
        return
    step = max(1, BLOCK_BYTES // max(1, sum(array[:1].nbytes for array in arrays)))
    for start in range(0, len(arrays[0]), step):
        parts = [(spec, array[start : start + step]) for spec, array in pairs]
        try:
            columns = tuple(_column(spec, part) for spec, part in parts)
        except BadValue as fault:
            raise BadRecord(start + fault.row, str(fault)) from None
        yield Block(len(parts[0][1]), columns)


def _column(spec: InputSpec, rows: np.ndarray) -> Column:
    sizes = np.full(len(rows), rows[0].size)
    return Column.of(spec, cast_numbers(spec, rows.ravel(), sizes), [])
