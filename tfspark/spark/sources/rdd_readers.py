"""Readers of partitions that hold Python records, or pickled blocks of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tfspark.data.blocks import PICKLED, BadRecord, Block, records_in, to_blocks
from tfspark.data.encoding import blocks_in
from tfspark.data.schema import STRING, BadValue, Schema
from tfspark.data.schema_inference import FieldStats


def unpickle_to_blocks(schema: Schema, encoded: Iterable[Any]) -> Iterator[Block]:
    return to_blocks(schema, records_in(PICKLED, blocks_in(encoded)))


def to_blocks_finding_strings(schema: Schema, records: Iterable[Any]) -> Iterator[Block]:
    """As ``to_blocks``, but an input for which the first record has a string is a string."""
    records = iter(records)
    for first in records:
        try:
            seen = map(FieldStats.of_value, schema.values(first))
        except BadValue as error:
            raise BadRecord(0, str(error)) from None
        specs = [
            replace(spec, dtype=STRING) if observed.dtype == STRING else spec
            for spec, observed in zip(schema.specs, seen, strict=True)
        ]
        yield from to_blocks(replace(schema, tree=schema.nest(specs)), chain([first], records))


def first_types(encoded: Iterable[Any]) -> list[list[str]]:
    """Returns ``[dtypes]`` of an encoded partition: ``[]`` if empty, ``[[]]`` after an error."""
    _, block = islice(encoded, 2)
    if isinstance(block, Block):
        return [[spec.dtype for spec in block.specs]]
    return [] if block.error is None else [[]]
