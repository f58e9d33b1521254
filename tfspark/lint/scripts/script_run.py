"""Holds what has been checked while a script runs, and decides whether the script goes on."""

import ast
import contextlib
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from tfspark.lint.findings import Finding
from tfspark.lint.graph.frames import calling_line, stack
from tfspark.lint.rules import ABOUT_BATCH_SIZES, ABOUT_LABELS, ABOUT_SIZES, ABOUT_SPARK

PATIENCE = 2.0  # the seconds that a loop may repeat known steps, as it may end in a short batch
_MOST_CHECKS = 20  # for one line, whose batches may all differ in shape


class CannotCheck(Exception):
    """The target cannot be checked any further. The message says why, and what to do."""


@dataclass(eq=False)
class ScriptRun:
    """One run of a script. ``end`` ends the process, and takes the reason if there is one."""

    batch_sizes: Sequence[int] | None
    ignore: Collection[str]
    timeout: int  # the seconds that may pass with no new check
    end: Callable[[BaseException | None], NoReturn]
    folder: str = field(default_factory=os.getcwd)  # paths are shown from here

    def __post_init__(self) -> None:
        self.ignore = {*self.ignore, *ABOUT_SPARK}  # the script trains by itself
        self.findings: list[Finding] = []
        self.checks = self.skipped_steps = 0
        self.is_checking = self.has_guessed = False
        self.transformers: list[ast.NodeTransformer] = []  # for the script's source
        self.stand_ins: list[str] = []  # where and why each was needed
        self.unchecked: set[str] = set()  # the rules that need what a stand-in replaced
        self.doubted: list[Finding] = []  # the errors that a stand-in may have caused
        self.given_data: set[object] = set()  # the Keras models that got data
        self.last_checks: list[Callable[[], None]] = []  # for the models that got no data
        self._checked_at = time.monotonic()
        self._seen: set[Hashable] = set()
        self._checks_by_line: Counter[object] = Counter()

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def has_grid(self) -> bool:
        """Whether a step pairs all records, which may take more memory than there is."""
        return any(finding.code == "cross-record-broadcast" for finding in self.findings)

    @property
    def idle_seconds(self) -> float:
        """The time since the last step that was new."""
        return time.monotonic() - self._checked_at

    def guess(self) -> None:
        """Notes that a size, a branch or a loop has been decided without the data."""
        self.has_guessed = True
        self.unchecked |= ABOUT_LABELS | ABOUT_SIZES

    def doubts(self, finding: Finding) -> bool:
        """Returns whether a model fails, perhaps only on its stand-ins, and so is not checked."""
        return finding.code in self.unchecked - ABOUT_BATCH_SIZES and finding.severity == "error"

    def check(self, key: Hashable, find: Callable[[], Iterable[Finding]]) -> None:
        """Adds the findings of a step, unless a step with this key has been checked."""
        line = calling_line()
        if key in self._seen or self._checks_by_line[line] == _MOST_CHECKS:
            return
        self._seen.add(key)
        self._checks_by_line[line] += 1
        self.is_checking = True
        signal.alarm(self.timeout)
        try:
            with contextlib.chdir(self.folder):
                self.add(list(find()))
        except Exception as error:  # the script must not catch this and train
            self.end(error)
        self.is_checking = False

    def explain(self, find: Callable[[], Iterable[Finding]]) -> None:
        """Ends a script that is about to raise, if an error that is the cause can be found."""
        known, checks = len(self.findings), self.checks
        self.check(find, find)
        if any(finding.severity == "error" for finding in self.findings[known:]):
            self.end(None)
        self.checks = checks

    def add(self, findings: Sequence[Finding]) -> None:
        """Keeps one finding for each rule and place, and of two the one that is an error."""
        kept = {finding._key: finding for finding in self.findings}
        for finding in (f for f in findings if f.code not in self.unchecked):
            if self.has_guessed or (self.stand_ins and finding.code == "build-error"):
                details = (*finding.details, "note: found with stand-ins for the missing data")
                finding = replace(finding, severity="warning", details=details)
            earlier = kept.get(finding._key)
            if earlier is None or (earlier.severity, finding.severity) == ("warning", "error"):
                kept[finding._key] = finding
        self.findings = list(kept.values())
        self.doubted += filter(self.doubts, findings)
        self.checks += not any(map(self.doubts, findings))
        self._checked_at = time.monotonic()

    def skip_step(self) -> None:
        """Notes that the script goes on without a step that it asked for."""
        self.skipped_steps += 1
        if self.idle_seconds > 15 * PATIENCE:  # a library's loop cannot be left
            self.end(CannotCheck("it keeps repeating the same step"))

    def owns_call(self) -> bool:
        """Returns False inside a check, and inside tfspark's trainer, which checks by itself."""
        modules = (frame.module for frame in stack())
        return not self.is_checking and not any(
            name.startswith("tfspark.") and not name.startswith("tfspark.lint") for name in modules
        )
