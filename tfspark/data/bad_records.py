"""Counts and names the records that ``max_bad_records`` leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tfspark.errors import DataError
from tfspark.log import warn

_MOST_NAMED = 10


@dataclass
class LeftOut:
    """The records that did not fit their schema: each one's problem, by its index."""

    most: int = 0
    problems: dict[int, str] = field(default_factory=dict)

    def add(self, index: int, problem: str) -> bool:
        """Returns whether there is room for the record."""
        has_room = len(self.problems) < self.most
        if has_room:
            self.problems[index] = problem
        return has_room


def report(split: str, problems: Sequence[str], records: int, most: int) -> None:
    """Warns of the ones left out among so many ``records``, or refuses more than ``most``."""
    named = "".join(f"\n- {each}" for each in problems[:_MOST_NAMED])
    if len(problems) > most:
        raise DataError(
            f"more than max_bad_records={most} {split} records cannot be read; mend them, or "
            f"raise that number. The first are:{named}"
        )
    if len(problems) > _MOST_NAMED:
        named += "\ndataset.bad_records lists them all"
    if problems:
        warn(f"left out {len(problems):,} of {records:,} {split} records:{named}")
