"""Lets the fits of several threads, such as a ``CrossValidator``'s, train side by side.

Only one of them at a time works on the driver. It lets the next go on while its workers run.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass

from tfspark.spark import capacity, slots
from tfspark.spark.backend import Backend
from tfspark.spark.connect.reachability import is_reachable

_driver = threading.Condition()
_running: list[Fit] = []


@dataclass(eq=False)
class Fit:
    """What a running fit has to itself."""

    backend: Backend
    slots: int
    total: int  # the slots that there are for all fits
    reads: Set[Hashable] = frozenset()
    writes: Set[Hashable] = frozenset()

    def claim(self, reads: Set[Hashable], writes: Set[Hashable]) -> None:
        """Wait until no other fit writes what this one uses, or uses what this one writes."""
        _driver.wait_for(
            lambda: not any(f.writes & (reads | writes) or f.reads & writes for f in _running)
        )
        self.reads, self.writes = reads, writes

    @contextlib.contextmanager
    def leaving_the_driver(self) -> Iterator[None]:
        _driver.release()
        try:
            yield
        finally:
            _driver.acquire()


@contextlib.contextmanager
def admitted(backend: Backend, workers: int | None) -> Iterator[Fit]:
    """Wait until the other fits leave slots for ``workers``. None asks for all the slots."""

    def fit_if_free() -> Fit | None:
        others = [fit for fit in _running if fit.backend is backend]
        if workers is None:
            return None if others else Fit(backend, 1, 1)
        total = others[0].total if others else _count_slots(backend)
        needed = workers + (not is_reachable(backend, backend.settings().slot_timeout))
        is_free = not others or needed + sum(fit.slots for fit in others) <= total
        return Fit(backend, needed, total) if is_free else None

    with _driver:
        fit = _driver.wait_for(fit_if_free)
        assert fit is not None
        _running.append(fit)
        try:
            yield fit
        finally:
            _running.remove(fit)
            _driver.notify_all()


def _count_slots(backend: Backend) -> int:
    """Under dynamic allocation, Spark adds executors for each fit, up to its limit."""
    backend.prepare()
    return capacity.most_slots(backend) or slots.estimate_slots(backend)
