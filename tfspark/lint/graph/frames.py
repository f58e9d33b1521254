"""Captures the Python stack cheaply, since hooks do so for every layer and every eager op."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from tfspark.tracebacks import SourceLine, user_line


class StackFrame(NamedTuple):
    filename: str
    lineno: int
    name: str
    module: str


def python_frames() -> Iterator[FrameType]:
    """Yields the current thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack() -> Iterator[StackFrame]:
    return map(summary, python_frames())


def summary(frame: FrameType) -> StackFrame:
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    return StackFrame(code.co_filename, frame.f_lineno, code.co_name, module)


def frames_below_user() -> list[StackFrame]:
    """Returns the user's innermost frame and the library frames below it, outermost first."""
    frames = []
    for frame in stack():
        frames.append(frame)
        if user_line([frame]):
            break
    return frames[::-1]


def calling_line() -> SourceLine | None:
    """Returns the user's line that led to this call."""
    return user_line(frames_below_user()[:1])


def is_own_file(path: str) -> bool:
    """Returns whether a file or a folder is the user's, and not an installed package's."""
    if "-packages" + os.sep in path:
        return False
    return user_line([StackFrame(path, 1, "", "")]) is not None and os.path.exists(path)
