"""Chooses the inputs that a layer is adapted to, and reads their values from blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tfspark.data.binding import match_names, named, named_leaves
from tfspark.data.blocks import BadRecord, Block
from tfspark.data.casting import row_of
from tfspark.data.schema import FieldSpec, Schema


@dataclass(frozen=True)
class Input:
    """One of a dataset's inputs, or one column of an input that was a pandas DataFrame."""

    spec: FieldSpec
    number: int  # in the schema
    column: int | None = None

    def shapes(self, block: Block) -> np.ndarray:
        """Returns each record's shape, without padding."""
        shapes = block.columns[self.number].shapes(np.arange(block.rows))
        return shapes if self.column is None else shapes[:, :0]

    def sizes(self, block: Block) -> np.ndarray:
        return self.shapes(block).prod(axis=1)

    def columns(self) -> list[Input]:
        """Returns the columns of an input that was a pandas DataFrame."""
        return [
            Input(replace(self.spec, name=name, shape=(), columns=()), self.number, column)
            for column, name in enumerate(self.spec.columns)
        ]

    def numbers(
        self, block: Block, dtype: Any = None, harm: str = ", which no layer can be adapted to"
    ) -> np.ndarray:
        """Returns every record's elements in turn, which must be finite as ``dtype``."""
        values = block.columns[self.number].all_elements()
        if self.column is not None:
            values = values.reshape(block.rows, -1)[:, self.column]
        with np.errstate(over="ignore"):
            cast = values if dtype is None else values.astype(dtype, copy=False)
        if cast.dtype.kind == "f" and not (is_finite := np.isfinite(cast)).all():
            first = int(is_finite.argmin())
            raise BadRecord(
                row_of(first, self.sizes(block)),
                f"{self.spec.name!r} holds {values[first]}{harm}; "
                "replace such values with df.fillna or df.replace, or in a transform=",
            )
        return cast

    def strings(self, block: Block) -> pa.Array:
        """Returns every record's elements in turn."""
        array = block.batch.column(self.number)
        values = (array.field("data") if self.spec.varies else array).flatten()
        if self.column is None:
            return values
        return values.take(np.arange(self.column, len(values), len(values) // block.rows))


def find_input(schema: Schema, name: Any) -> Input | None:
    """Finds an input by its name or by its key in a dict, or else a pandas DataFrame's column."""
    candidates = _candidates(schema)
    pairs = match_names([named(own) for own, _ in candidates], [named(name)])
    return candidates[pairs[0]][1] if pairs else None


def input_names(schema: Schema) -> str:
    """Lists what ``find_input`` finds, for a message."""
    return f"{list(dict.fromkeys(name for name, _ in _candidates(schema)))!r:.300}"


def choose_inputs(schema: Schema, given: Any, may_join: bool) -> list[Input]:
    """Resolves ``input=``. ``may_join`` lets a list of features stand for the layer's input."""
    if given is None:
        return _features(schema, may_join)
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise TypeError(f"input must be an input's name or a list of names, not {given!r:.60}")
    inputs = []
    for name in names:
        if (found := find_input(schema, name)) is None:
            raise ValueError(f"the dataset has no input {name!r}; it has {input_names(schema)}")
        inputs.append(found)
    return inputs


def names_of(inputs: Sequence[Input]) -> str:
    names = [each.spec.name for each in inputs]
    return f"{names if len(names) > 1 else names[0]!r:.200}"


def _candidates(schema: Schema) -> list[tuple[str, Input]]:
    """Pairs of a name and its input. A dict's key has priority, as it has for a model."""
    whole = [Input(spec, number) for number, spec in enumerate(schema.specs)]
    keys = [leaf.label for leaf in named_leaves(schema.tree)]
    columns = [(column.spec.name, column) for each in whole for column in each.columns()]
    return [*zip(keys, whole, strict=True), *zip(schema.names, whole, strict=True), *columns]


def _features(schema: Schema, may_join: bool) -> list[Input]:
    """The dataset's only input, or the features of records that are ``(features, labels)``."""
    tree, specs = schema.tree, schema.specs
    if len(specs) == 1:
        return [Input(specs[0], 0)]
    is_pair = isinstance(tree, tuple) and (len(tree) <= 2 or not specs[0].is_named)
    if is_pair or (isinstance(tree, list) and specs[0].name == "features"):
        features = Schema([tree[0]])
        if len(features.specs) == 1 or (may_join and not features.has_dicts):
            return [Input(spec, number) for number, spec in enumerate(features.specs)]
    raise ValueError(
        f"the dataset has several inputs; name the layer's in input=, one of {input_names(schema)}"
    )
