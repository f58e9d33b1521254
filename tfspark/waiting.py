"""Shows a long wait on the driver: a bar on a terminal or in a notebook, else plain lines."""

from __future__ import annotations

import contextlib
import html
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from tfspark.errors import printable
from tfspark.log import logger

#: Returns how many tasks have ended, and how many there are; the latter is 0 if it is unknown.
Tasks = Callable[[], tuple[int, int]]

LINE_SECONDS = 30.0  # between plain lines
_SILENT_SECONDS, _REDRAW_SECONDS = 2.0, 0.5
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} tasks"
_is_shown = ContextVar("is_shown", default=True)
_open: list[Wait] = []  # only the latest draws


def is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookOutput:
    """Redraws one output, which needs no widgets, and stays in a saved notebook."""

    _handle: Any = None

    def draw(self, text: str, done: int = 0, total: int | None = None) -> None:
        from IPython.display import display

        bar = f'<progress value="{done}" max="{total}"></progress> ' if total else ""
        content = {"text/plain": text, "text/html": f"<div>{bar}{html.escape(text)}</div>"}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def clear(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)


@contextlib.contextmanager
def shown(is_shown: bool) -> Iterator[None]:
    """Applies a call's ``progress`` option to the waits within it."""
    token = _is_shown.set(is_shown and _is_shown.get())
    try:
        yield
    finally:
        _is_shown.reset(token)


class Wait:
    """Shows what is being done, from when that has taken a moment until ``close``."""

    def __init__(self, doing: str, tasks: Tasks = lambda: (0, 0)) -> None:
        self._doing, self._tasks = printable(doing), tasks
        self._started, self._closed = time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._show, name="tfspark-wait", daemon=True)
        if _is_shown.get() and logger.isEnabledFor(logging.INFO):
            _open.append(self)
            self._thread.start()

    def __enter__(self) -> Wait:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._closed.set()
            self._thread.join(_SILENT_SECONDS)  # it may be asking a Spark that has frozen

    def _show(self) -> None:
        if is_notebook():
            output = NotebookOutput()
            for text, done, total in self._states(_SILENT_SECONDS, _REDRAW_SECONDS):
                output.draw(text, done, total)
            output.clear()
        elif sys.stderr.isatty():
            self._show_bar()
        else:
            for text, done, total in self._states(LINE_SECONDS, LINE_SECONDS):
                tasks = f", {done} of {total} tasks" if total else ""
                print(f"{text}{tasks}", file=sys.stderr, flush=True)

    def _show_bar(self) -> None:
        from tqdm import tqdm

        bar = None
        for text, done, total in self._states(_SILENT_SECONDS, _REDRAW_SECONDS):
            if bar is None:
                bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
            bar.n, bar.total, bar.bar_format = done, total, _BAR if total else "{desc}"
            bar.set_description_str(text)
        if bar is not None:
            bar.close()

    def _states(self, first: float, later: float) -> Iterator[tuple[str, int, int]]:
        while not self._closed.wait(first):
            first, tasks = later, (0, 0)
            if _open[-1:] == [self]:
                with contextlib.suppress(Exception):  # Spark has stopped, which the job reports
                    tasks = self._tasks()
                yield self._text(), *tasks

    def _text(self) -> str:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        return f"{self._doing}: {minutes}:{seconds:02}"
