"""Where each worker's time goes, with waiting for slower workers apart from the exchange."""

import time
from collections.abc import Sequence

import numpy as np

from tfspark.distributed.communicator import Communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import Timings

_ALL_REDUCE = 2  # its place in a step's seconds
_STEPS_BETWEEN_REPORTS = 256


class StepClock:
    """Every worker makes the same calls of ``step`` and ``report``, which may communicate."""

    def __init__(self, communicator: Communicator, driver: DriverClient) -> None:
        self._communicator, self._driver = communicator, driver
        self._unsent: list[tuple[float, ...]] = []
        self._step = 0
        self._step_ended: float | None = None

    def step(self, number: int, seconds: Sequence[float]) -> tuple[float, ...]:
        """Returns the step's seconds, in which all that came since the last step is input."""
        now, own = time.perf_counter(), tuple(seconds)
        if self._step_ended is not None:
            own = (now - self._step_ended - sum(own[1:]), *own[1:])
        self._step, self._step_ended = number, now
        self._unsent.append(own)
        if len(self._unsent) == _STEPS_BETWEEN_REPORTS:
            self.report()
        return own

    def skip(self) -> None:
        """Leaves out the time before the next step, which went into other work than training."""
        self._step_ended = None

    def report(self) -> None:
        if self._unsent:
            own, self._unsent = np.array([self._unsent]), []
            everyone = self._communicator.all_gather(own)
            if self._communicator.rank == 0:
                self._driver.send(Timings(self._step, with_waiting(everyone)))


def with_waiting(seconds: np.ndarray) -> np.ndarray:
    """Sums seconds by worker, step and phase over the steps, and adds the phase of waiting.

    The last worker to reach a step's exchange waits for no other. So its time there is that of the
    exchange itself, and what the others spend beyond that is waiting.
    """
    totals, exchange = seconds.sum(axis=1), seconds[:, :, _ALL_REDUCE].min(axis=0).sum()
    waiting = np.maximum(totals[:, _ALL_REDUCE] - exchange, 0)
    totals[:, _ALL_REDUCE] = exchange
    return np.column_stack([totals, waiting])
