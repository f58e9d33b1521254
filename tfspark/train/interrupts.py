"""Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Interrupts:
    """Defers Ctrl-C and SIGTERM until the block ends. A second Ctrl-C raises at once.

    It replaces PySpark's handler, which would cancel the job before the workers send the weights.
    """

    def __init__(self) -> None:
        self._signals: set[int] = set()
        self._previous: dict[int, Any] = {}
        self._defers = True
        #: Whether a second Ctrl-C came, so that nothing more should be waited for.
        self.is_forced = False

    @property
    def received(self) -> bool:
        return bool(self._signals)

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            if callable(signal.getsignal(signal.SIGINT)):
                self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)
            if signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
                self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> bool:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if signal.SIGTERM in self._signals:
            signal.raise_signal(signal.SIGTERM)
            if self._previous[signal.SIGTERM] is signal.SIG_DFL:
                # The kernel does not end a container's first process for a signal.
                raise SystemExit(128 + signal.SIGTERM)
        if signal.SIGINT in self._signals and kind is None:
            raise KeyboardInterrupt
        # The program's own handler has taken SIGTERM, for which ``at_once`` raised.
        return kind is KeyboardInterrupt and self._signals == {signal.SIGTERM}

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Raise ``KeyboardInterrupt`` on any signal, during work that has no step to finish."""
        self._defers = False
        try:
            yield
        finally:
            self._defers = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.is_forced |= self.received and number == signal.SIGINT
        self._signals.add(number)
        if self.is_forced or not self._defers:
            raise KeyboardInterrupt
