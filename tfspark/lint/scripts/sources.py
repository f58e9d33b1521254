"""Executes the user's files, from the disk or from the edited text that ``--fix`` is trying."""

import importlib.machinery
import io
import linecache
import sys
import tokenize
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

from tfspark.lint.graph.frames import is_own_file
from tfspark.lint.patching import wrap
from tfspark.lint.scripts import loops


class Sources:
    """``edited`` holds, by path, the text that stands in for a file."""

    def __init__(self, edited: Mapping[str, str]) -> None:
        self._edited = edited
        # The script's own modules load from here too, and AutoGraph reads from here.
        wrap(linecache, "updatecache", self._reread)
        wrap(importlib.machinery.SourceFileLoader, "get_code", self._get_code)

    def run(self, path: str, name: str, cells: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Executes a file, or a notebook's cells, as the module ``name``. Returns its globals."""
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({"__file__": path} if cells is None else {"display": print})
        for filename, text in ({path: None} if cells is None else cells).items():
            exec(self._code(filename, text), vars(module))
        return vars(module)

    def _get_code(self, original: Any, loader: Any, name: str) -> Any:
        return self._code(loader.path) if is_own_file(loader.path) else original(loader, name)

    def _reread(self, original: Any, path: str, *args: Any, **kwargs: Any) -> list[str]:
        if path not in self._edited:
            return original(path, *args, **kwargs)
        _remembered(self._edited[path], path)
        return linecache.getlines(path)

    def _code(self, path: str, text: str | None = None) -> CodeType:
        if (text := self._edited.get(path, text)) is None:
            try:
                with tokenize.open(path) as file:
                    text = file.read()
            except UnicodeDecodeError as error:
                line = error.object.count(b"\n", 0, error.start) + 1
                said = f"the file is not in {error.encoding}; save it as UTF-8"
                raise SyntaxError(said, (path, line, 0, "")) from None
        return loops.compiled(_remembered(text, path), path)


def _remembered(text: str, filename: str) -> str:
    """Makes tracebacks, AutoGraph and the rules see this text under a file's name."""
    lines = io.StringIO(text, newline=None).readlines()
    linecache.cache[filename] = (len(text), None, lines, filename)
    return "".join(lines)
