"""Turns the first Ctrl-C into a request to stop after the current step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class Interrupts:
    """While this is open it replaces PySpark's handler, which would cancel the workers' job
    before they could hand over the weights. A second Ctrl-C raises at once."""

    def __init__(self) -> None:
        self.received = False
        self._is_patient = True

    def __enter__(self) -> Interrupts:
        self._previous = None
        if threading.current_thread() is threading.main_thread():
            previous = signal.getsignal(signal.SIGINT)
            if callable(previous):
                self._previous = previous
                signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
        if self.received and kind is None:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that has no step to finish."""
        self._is_patient = False
        try:
            yield
        finally:
            self._is_patient = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received or not self._is_patient:
            raise KeyboardInterrupt
        self.received = True
