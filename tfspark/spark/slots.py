"""Finds free task slots for the workers, within ``slotTimeout``."""

from __future__ import annotations

import contextlib
import random
import time
from dataclasses import dataclass

from tfspark.errors import ClusterError
from tfspark.log import logger, warn
from tfspark.settings import SLOT_TIMEOUT
from tfspark.spark import background, capacity, jobs, memory
from tfspark.spark.backend import Backend
from tfspark.spark.connect import reachability
from tfspark.spark.scouts import Scouts, SilentScouts

_MOST_SCOUTS = 1024
# A count ends once no slot has been added for this long:
_CONFIRM_SECONDS = 0.5  # if it equals the last count,
_STRAGGLER_SECONDS = 20.0  # if the configuration promises more,
_SETTLE_SECONDS = 3.0  # and otherwise.
_LEAST_PATIENCE = 10.0  # enough for Spark's wait for locality, and for Python to start


@dataclass(frozen=True)
class WorkerCount:
    """What ``num_workers`` asks for. Unless ``is_given``, ``most`` is tfspark's own limit."""

    least: int
    most: int
    is_given: bool = True

    @property
    def is_fixed(self) -> bool:
        return self.is_given and self.least == self.most

    @property
    def is_elastic(self) -> bool:
        return self.is_given and self.least < self.most


class SlotShortage(Exception):
    """Only ``found`` tasks had started when no more had come for ``seconds``."""

    def __init__(self, found: int, seconds: float) -> None:
        self.found, self.seconds = found, seconds


class SlotSearch:
    """The search for slots in one ``optimize()``, over all its launches."""

    def __init__(self, backend: Backend, wanted: WorkerCount, timeout: float | None = None) -> None:
        backend.prepare()
        self.backend, self.wanted = backend, wanted
        self._timeout = timeout or backend.settings().slot_timeout
        self._waited = 0.0
        self._scouted: set[str] = set()  # the executors that scouts have had import TensorFlow
        #: Slots that the workers must leave free.
        self._spare = 0 if reachability.is_reachable(backend, self._timeout) else 1
        self._capacity = capacity.most_slots(backend)
        self._require_capacity(self._capacity)
        self.most = min(wanted.most, (self._capacity or wanted.most + 1) - self._spare)
        if wanted.is_elastic and self._spare:
            warn(
                "the executors cannot connect to this Spark Connect client, so training will not "
                "grow while it runs; it starts on the task slots that exist"
            )

    @property
    def may_grow(self) -> bool:
        return self.wanted.is_elastic and not self._spare

    def find(self) -> int:
        """Returns a number of free slots that ``wanted`` allows. Spark does not reserve them."""
        backend, wanted = self.backend, self.wanted
        if backend.is_local and self._capacity and not self.may_grow:
            if backend.counted_slots is None and not self._spare:
                self._count(1, 1)  # which starts the executor's fork server early
            backend.counted_slots = self._capacity
            return self.most
        most = min(self.most, max(wanted.least, _MOST_SCOUTS))
        slots = self._count(wanted.least, most)
        is_new, backend.counted_slots = slots != backend.counted_slots, slots
        found = slots - self._spare
        if is_new and not wanted.is_given and found < self.most:
            if capacity.is_dynamic(backend):
                logger.info("to have Spark add executors, give num_workers=(least, most)")
            elif self._capacity:
                warn(
                    f"Spark has only {slots} of its {self._capacity} task slots free, so training "
                    "goes on without the others; to wait for them, give num_workers"
                )
        return found

    def patience(self) -> float:
        """How long tasks may hold their slots while no more arrive.

        It is random, so that of two trainings that hold each other's slots, one gives way first.
        """
        chosen = random.SystemRandom().uniform(0.1, 0.4) * self._timeout  # users seed ``random``
        return max(_LEAST_PATIENCE, chosen)

    def check(self, found: int, seconds: float, patience: float) -> None:
        """Raises ``SlotShortage`` if a group of tasks should stop waiting for the rest."""
        memory.require_no_kill(self.backend, self._scouted)
        if self._waited + seconds > self._timeout or (found and seconds > patience):
            raise SlotShortage(found, seconds)

    def give_way(self, shortage: SlotShortage, needed: int) -> None:
        """Call this once the slots are released. It returns if there is time to try again."""
        self._waited += shortage.seconds
        if self._waited < self._timeout:
            slots = needed + self._spare
            logger.info("only %d of %d task slots are free; trying again", shortage.found, slots)
            return time.sleep(0.5)  # for the tasks of other jobs to take them
        self.backend.require_running()
        if not shortage.found and needed == 1:
            raise jobs.no_slot(self._timeout)
        raise ClusterError(
            f"Spark has not had {needed + self._spare} free task slots for {self._timeout:g} s"
            f"{self._spare_note()}; let other jobs finish, lower num_workers, check that the "
            f"cluster can grant the executors, or raise {SLOT_TIMEOUT}"
        ) from None

    def restart(self) -> None:
        """Give the next launch the whole timeout, since this one got its slots."""
        self._waited = 0.0

    def _count(self, least: int, most: int) -> int:
        """Counts the free slots for that many workers, and the spare one."""
        background.wait_while_running()
        kind = Scouts if self.backend.is_reachable else SilentScouts
        while True:
            patience = self.patience()
            try:
                with contextlib.closing(kind(self.backend, most + self._spare)) as scouts:
                    self._scouted = scouts.executors
                    while (found := scouts.count(0.1)) < scouts.size:
                        if scouts.job.ended.is_set():
                            scouts.job.wait()
                            raise ClusterError("Spark ended the search for task slots early")
                        if found < least + self._spare:
                            self.check(found, scouts.waited_seconds(), patience)
                        elif scouts.waited_seconds() >= self._settle_seconds(found):
                            break
                    return found
            except SlotShortage as shortage:
                self.give_way(shortage, least)

    def _settle_seconds(self, found: int) -> float:
        if self.wanted.is_elastic or found == self.backend.counted_slots:
            return _CONFIRM_SECONDS
        is_promised = self._capacity and not capacity.is_dynamic(self.backend)
        return min(self._timeout, _STRAGGLER_SECONDS if is_promised else _SETTLE_SECONDS)

    def _require_capacity(self, slots: int | None) -> None:
        if slots == 0:
            raise jobs.no_slot(None)
        if slots is not None and slots < self.wanted.least + self._spare:
            raise ClusterError(
                f"num_workers={self.wanted.least}, but Spark can run only {slots} "
                f"task{'s' * (slots > 1)} at once{self._spare_note()}; lower num_workers or "
                "spark.task.cpus, or give Spark more cores"
            )

    def _spare_note(self) -> str:
        note = " (one carries the messages of this client, which the executors cannot reach)"
        return note * self._spare


def count_slots(backend: Backend, timeout: float | None = None) -> int:
    """The task slots that workers can have now."""
    return SlotSearch(backend, WorkerCount(1, _MOST_SCOUTS, is_given=False), timeout).find()


def estimate_slots(backend: Backend) -> int:
    """The task slots that training will probably find. Only training refuses too few."""
    if backend.is_stopped() or capacity.is_dynamic(backend):
        return 1
    if known := capacity.most_slots(backend) or backend.counted_slots:
        return known
    try:
        return count_slots(backend, min(backend.settings().slot_timeout, _STRAGGLER_SECONDS))
    except ClusterError:
        return 1
