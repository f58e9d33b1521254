"""Runs the user's ``transform`` with a seed for each record, and reports its errors."""

import math
import pickle
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tfspark.data import random_transforms
from tfspark.data.blocks import BadRecord, Block, records_of, to_blocks
from tfspark.data.column import Column
from tfspark.data.processor import BadRecordError, Epochs, Processor, record_name
from tfspark.data.random_transforms import MustNotBeRandom
from tfspark.data.sampler import derived_seed, random_keys
from tfspark.data.schema import FieldSpec, Schema
from tfspark.data.watchdog import STALL_REMEDY, Stalled, format_stack, watchdog
from tfspark.errors import ClusterError, DataError
from tfspark.settings import StallLimits

#: An extra column in the shards of a split that has a transform: each record's source position.
POSITION = FieldSpec("<position>", (), "int64")
_PURPOSE = 2  # for ``derived_seed``; the bucket sampler uses 0 and 1


class _GlobalGenerators:
    """Keeps the states of ``random`` and ``np.random`` while a transform reseeds them."""

    _saved: tuple[Any, Any] | None = None

    def save(self) -> None:
        if self._saved is None:
            self._saved = random.getstate(), np.random.get_state(legacy=False)

    def restore(self) -> None:
        if self._saved is not None:
            random.setstate(self._saved[0])
            np.random.set_state(self._saved[1])
            self._saved = None


@dataclass(frozen=True)
class Transform(Processor):
    split: str | None  # None when scoring, where positions count within a partition
    pickled: bytes  # see ``serialize_transform``
    stored: Schema  # of the records that it is given
    limits: StallLimits
    partition: int = 0  # the partition being scored, for error messages
    _loaded: list[Callable[[Any], Any]] = field(default_factory=list, compare=False, repr=False)
    _generators: _GlobalGenerators = field(default_factory=_GlobalGenerators, compare=False)
    _seen: list[int] = field(default_factory=lambda: [0], compare=False, repr=False)

    def apply(
        self,
        schema: Schema,
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
        seed: int,
        epoch: Epochs,
    ) -> Block:
        try:
            (block,) = to_blocks(
                schema, self.outputs(columns, rows, positions, seed, epoch), math.inf
            )
        except BadRecord as bad:
            position = positions[bad.index]
            problem = f"the transform's output for {self._name(position)}: {bad}"
            raise BadRecordError(problem, position) from None
        return block

    def outputs(
        self,
        columns: Sequence[Column],
        rows: np.ndarray,
        positions: np.ndarray,
        seed: int,
        epoch: Epochs,
    ) -> Iterator[Any]:
        """Yields the transformed ``rows``, which have ``positions`` in the source.

        The global random generators are restored after the last row. A caller that lets the
        user's other code run before then must pass what it yields through ``isolated``.
        """
        watchdog.attach()
        keys = random_keys(positions, derived_seed(seed, _PURPOSE), epoch).tolist()
        records = records_of(self.stored, columns, rows)
        try:
            for number, (record, key) in enumerate(zip(records, keys, strict=True)):
                position = positions[number]
                self._generators.save()
                if not self._loaded:  # before the seeding, since an import may draw numbers
                    self._loaded.append(self._call(_load, self.pickled, position))
                _seed(key)
                if isinstance(function := self._loaded[0], MustNotBeRandom):
                    reread = partial(records_of, self.stored, columns, rows[number : number + 1])
                    output = self._unless_random(function.function, record, reread, position)
                else:
                    output = self._call(function, record, position)
                if output is None:
                    raise BadRecordError(
                        f"the transform returned None for {self._name(position, record)}; return "
                        "the new record",
                        position,
                    )
                yield output
        finally:
            self._generators.restore()

    def isolated(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yields blocks made from ``outputs``, and restores the global generators between them.

        Doing that for each record would take ten times as long as the rest of its handling.
        """
        try:
            for block in blocks:
                self._generators.restore()
                yield block
        finally:
            self._generators.restore()

    def _unless_random(
        self,
        function: Callable[[Any], Any],
        record: Any,
        reread: Callable[[], Iterator[Any]],
        position: int,
    ) -> Any:
        """``reread`` gives a new copy of the record, since the function may change its own."""
        marks = random_transforms.generator_marks()
        output = self._call(function, record, position)
        repeats = random_transforms.repeats(
            self._seen[0], has_drawn=marks != random_transforms.generator_marks()
        )
        self._seen[0] += 1
        if repeats:  # the function may fill one buffer on every call
            output = random_transforms.copy_of(output)
        for repeat in range(repeats):
            _seed(derived_seed(self._seen[0], repeat))
            if not random_transforms.are_same(
                output, self._call(function, next(reread()), position)
            ):
                raise DataError(
                    f"the transform is random: it gave two different results for "
                    f"{self._name(position)}, so validation and scoring would be random too; "
                    "give the dataset a val_transform that leaves the augmentation out"
                )
        return output

    def _call(self, function: Callable[[Any], Any], argument: Any, position: int) -> Any:
        name = self._name(position)
        try:
            return watchdog.call_transform(function, argument, name, self.limits)
        except (KeyboardInterrupt, ClusterError):
            raise
        except BaseException as error:  # sys.exit too
            stack = format_stack(traceback.extract_tb(error.__traceback__))
            if isinstance(error, Stalled):
                raise DataError(
                    f"the transform stalled on {name} for {self.limits.timeout:g} s{stack}\n"
                    + STALL_REMEDY
                ) from None
            cause = "".join(traceback.format_exception_only(error)).rstrip()
            if function is _load:
                raise DataError(f"the transform failed on {name}:{stack}\n{cause:.2000}") from None
            problem = f"the transform failed on {self._name(position, argument)}:"
            raise BadRecordError(f"{problem}{stack}\n{cause:.2000}", position) from None

    def _name(self, position: int, record: Any = None) -> str:
        return record_name(self.split, self.partition, position, record)


def _seed(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 32)


def _load(pickled: bytes) -> Callable[[Any], Any]:
    try:
        return pickle.loads(pickled)
    except ImportError as error:
        raise ClusterError(
            f"the transform needs the module {error.name!r}, which the executors lack; "
            "install it there, or send it with sc.addPyFile"
        ) from None
