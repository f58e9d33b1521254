"""Finds the user's line among the frames of a traceback."""

import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

_FRAMEWORKS = (
    "IPython",
    "ipykernel",
    "keras",
    "numpy",
    "optree",
    "py4j",
    "pyspark",
    "tensorflow",
    "tf_keras",
    "tf_slim",
    "tfspark",
)
_GENERATED = re.compile(r"^<frozen |__autograph_generated_file")
_NOTEBOOK_CELL = re.compile(r"(?P<path>.+)#cell(?P<cell>\d+)")
_IPYTHON_CELL = re.compile(r"In\s*\[(\d+)\]|^<ipython-input-(\d+)-")
_originals: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # by graph and op name


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's program. ``filename`` is what Python compiled it under."""

    filename: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    @property
    def path(self) -> str:
        """The path of the file, or of the notebook that has the cell."""
        match = _NOTEBOOK_CELL.fullmatch(self.filename)
        return match["path"] if match else self.filename

    @property
    def cell(self) -> int | None:
        """The cell's place in a notebook on disk, or its ``In[n]`` in a live IPython."""
        if match := _NOTEBOOK_CELL.fullmatch(self.filename):
            return int(match["cell"])
        match = _IPYTHON_CELL.search(_ipython_name(self.filename))
        return int(match[1] or match[2]) if match else None

    @property
    def place(self) -> str:
        """``train.py:12``, ``train.ipynb, cell 3, line 2`` or ``Cell In[3], line 2``."""
        if self.cell is None:
            return f"{short_path(self.filename)}:{self.line}"
        if self.path == self.filename:
            return f"Cell In[{self.cell}], line {self.line}"
        return f"{short_path(self.path)}, cell {self.cell}, line {self.line}"

    def __str__(self) -> str:
        return f"{self.place}   {self.text}".rstrip()


def user_line(frames: Iterable[Any]) -> SourceLine | None:
    """The innermost frame outside tfspark, the frameworks and the standard library.

    ``frames`` runs from the outermost call inwards, as ``op.traceback`` and
    ``traceback.extract_tb`` do.
    """
    for frame in reversed(list(frames)):
        if not _is_library(frame.filename):
            return SourceLine(frame.filename, frame.lineno)
    return None


def frames_of(op: Any) -> list[Any]:
    """The calls that made a TensorFlow op, or that made the op of which it is a copy."""
    return list(_originals.get(op.graph, {}).get(op.name, op).traceback or ())


def note_copy(copy: Any, original: Any) -> None:
    """Make ``frames_of`` give the original op's frames for the copy."""
    _originals.setdefault(copy.graph, {})[copy.name] = original


def cell_filename(notebook: str, cell: int) -> str:
    """The filename to compile a cell under, from which ``SourceLine`` reads both arguments."""
    return f"{notebook}#cell{cell}"


def short_path(path: str) -> str:
    """Make the path relative to the working directory, if it lies below that."""
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return path


def first_sentence(message: str) -> str:
    """Returns TensorFlow's message without the node and the shapes that it adds."""
    said = re.sub(r"^(\w+Error: |\{\{function_node .*?\}\} )+", "", message.strip())
    return re.split(r" for '\{\{node| for '[^']*' \(op:| \[Op:|\n", said)[0].rstrip(". ")


def _ipython_name(filename: str) -> str:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if hasattr(ipython, "get_ipython") and ipython else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return " ".join((describe(filename) if describe else None) or [filename])


@cache
def _is_library(filename: str) -> bool:
    """Compares with where packages are installed, so a user's folder may have any name."""
    if _GENERATED.search(filename):
        return True
    path = Path(os.path.realpath(filename))
    if any(path.is_relative_to(folder) for folder in _framework_folders()):
        return True
    standard = os.path.realpath(sysconfig.get_path("stdlib"))
    if not path.is_relative_to(standard):
        return False
    return not path.relative_to(standard).parts[0].endswith("-packages")


@cache
def _framework_folders() -> list[str]:
    folders = []
    for name in _FRAMEWORKS:
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin is None and name not in sys.modules:
            # A bare folder of that name on the path is a namespace package, and has no origin.
            origin = getattr(importlib.util.find_spec(name), "origin", None)
        if origin:
            folders.append(os.path.dirname(os.path.realpath(origin)))
    return folders
