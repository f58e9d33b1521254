"""Checks and holds the arguments that every ``TFDataset.from_*`` takes."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tfspark.arguments import check_batch_size, check_int
from tfspark.data.bucket_sampler import Bucketing
from tfspark.data.epochs import EpochOptions
from tfspark.data.random_transforms import MustNotBeRandom
from tfspark.data.schema import Schema, Split
from tfspark.spark.serialization import serialize_transform
from tfspark.spark.sources.schema_parsing import nested_schema

_DEFAULT_BATCH_SIZE = 32


class DatasetConfig:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """``arguments`` are a constructor's, by name, with its keywords under ``options``."""
        given = {**arguments, **arguments.get("options", {})}.get
        batch_size, features, labels = given("batch_size"), given("features"), given("labels")
        self.batch_size = size_or_unset("batch_size", batch_size)
        self.batch_per_thread = size_or_unset("batch_per_thread", given("batch_per_thread"))
        if self.batch_size > 0 and self.batch_per_thread > 0:
            raise ValueError("pass batch_size to train or batch_per_thread to predict, not both")
        if self.batch_size < 0 and self.batch_per_thread < 0:
            size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
            self.batch_size = check_batch_size("batch_size", size)
        if features is None and labels is not None:
            raise ValueError("labels= goes with features=; declare both, or neither")
        self.hard_code_batch_size = given("hard_code_batch_size", False)
        self.shuffle = bool(given("shuffle") and not given("sequential_order"))
        seed = given("seed")
        self.seed = secrets.randbits(63) if seed is None else check_int("seed", seed)
        #: For each split, its transform, or the ``Maps`` that hold it.
        self.transforms: dict[Split, Any] = _transforms(given("transform"), given("val_transform"))
        self.declared = None if features is None else nested_schema(features, labels)
        self.pandas_columns: list[list[Any]] = []  # of each DataFrame that the records came from
        self.bucket_by = given("bucket_by")
        self.bucket_boundaries = _boundaries(self.bucket_by, given("bucket_boundaries"))
        self.pad_values = given("pad_values")
        self.max_bad_records = check_int("max_bad_records", given("max_bad_records", 0))
        self.validation_batch_size: int | None = None
        self.epochs = dict.fromkeys(Split, EpochOptions())

    @property
    def skips_bad(self) -> bool:
        return self.max_bad_records > 0

    def amend_epochs(self, split: Split, **changes: Any) -> None:
        """Leaves the options of a copy of this config as they are."""
        self.epochs = self.epochs | {split: replace(self.epochs[split], **changes)}

    def batch_size_of(self, split: Split) -> int:
        own = self.validation_batch_size if split == Split.VALIDATION else None
        return own or self.batch_size

    def refuse_needless_declaration(self, remedy: str) -> None:
        """Refuses ``features=`` without a transform, for a source that has its own schema."""
        if self.declared is not None and not self.transforms:
            raise ValueError(f"features= and labels= describe the output of transform=; {remedy}")

    def bucketing(self, schema: Schema) -> Bucketing | None:
        if self.bucket_by is None:
            return None
        number = input_number(schema, "bucket_by", self.bucket_by)
        spec = schema.specs[number]
        if not spec.varies:
            raise ValueError(
                f"bucket_by needs an input whose length varies, but {spec.name!r} is {spec}; "
                "declare that size as None, and leave the records unpadded"
            )
        return Bucketing(number, spec.shape.index(None), self.bucket_boundaries)


def input_number(schema: Schema, argument: str, name: str) -> int:
    names = schema.names
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"{argument} needs the name of an input, one of {names}, not {name!r:.60}")
    return names.index(name)


def size_or_unset(name: str, value: int | None) -> int:
    """As in TFPark, -1 stands for the one of the two batch sizes that is not in use."""
    return -1 if value is None or value == -1 else check_batch_size(name, value)


def _transforms(transform: Any, val_transform: Any) -> dict[Split, Callable[[Any], Any]]:
    for name, function in (("transform", transform), ("val_transform", val_transform)):
        if function is not None:
            serialize_transform(name, function)  # to fail early; each launch pickles it again
    if transform is None and val_transform is None:
        return {}
    if transform is None:
        raise ValueError("val_transform goes with transform=; pass both, or only transform")
    return {
        Split.TRAINING: transform,
        Split.VALIDATION: MustNotBeRandom(transform) if val_transform is None else val_transform,
    }


def _boundaries(bucket_by: Any, given: Any) -> tuple[int, ...]:
    if (bucket_by is None) != (given is None):
        raise ValueError(
            "bucket_by and bucket_boundaries go together, as in "
            "bucket_by='tokens', bucket_boundaries=[10, 20, 40]"
        )
    if given is None:
        return ()
    listed = list(given) if isinstance(given, Iterable) else []
    boundaries = tuple(check_int("each of bucket_boundaries", each, least=1) for each in listed)
    if not boundaries or any(low >= high for low, high in pairwise(boundaries)):
        raise ValueError(
            f"bucket_boundaries must list rising lengths, such as [10, 20, 40], not {given!r:.80}"
        )
    return boundaries
