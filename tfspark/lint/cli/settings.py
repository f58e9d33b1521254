"""Reads ``[tool.shape-lint]`` from ``pyproject.toml``: ``select``, ``ignore`` and ``exclude``."""

import fnmatch
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from tfspark.lint.rules import RULES, checked_codes
from tfspark.tracebacks import short_path


@dataclass(frozen=True)
class Settings:
    """A selector is a rule's code, the start of some codes such as ``batch-``, or ``ALL``."""

    folder: Path
    select: Sequence[str] = ("ALL",)
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def ignored(self, select: Sequence[str], ignore: Sequence[str]) -> list[str]:
        """Returns the codes to leave out, given the selectors on the command line.

        As in ruff, the more specific selector wins, and ``--select`` replaces the file's choice.
        """
        wanted, unwanted = (select, ignore) if select else (self.select, self.ignore)
        dropped = () if select else ignore
        return [c for c in RULES if _match(c, dropped) or _match(c, wanted) <= _match(c, unwanted)]

    def excludes(self, path: str) -> bool:
        """Returns whether a pattern names the file or a folder above it, by name or by path."""
        relative = PurePath(os.path.relpath(path, self.folder))
        names = [name for part in (relative, *relative.parents) for name in (str(part), part.name)]
        return any(
            fnmatch.filter(names, variant)
            for pattern in map(os.path.normpath, self.exclude)
            for variant in (pattern, pattern.replace("**/", ""))
        )


def settings_for(path: str) -> Settings:
    """Returns the nearest settings above a file, or else those above the working directory."""
    for folder in (*Path(path).parents, Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        try:
            if file.is_file() and (table := _table(file)) is not None:
                return Settings(folder, **table)
        except ValueError as error:
            raise ValueError(f"{short_path(str(file))}: {error}") from None
    return Settings(Path.cwd())


def check_selectors(selectors: Iterable[str]) -> None:
    checked_codes(s for s in selectors if not any(_match(code, [s]) for code in RULES))


def _table(file: Path) -> dict[str, list[str]] | None:
    table = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("shape-lint")
    if table is None:
        return None
    for key, value in table.items() if isinstance(table, dict) else [("", table)]:
        if key not in ("select", "ignore", "exclude"):
            raise ValueError(f"[tool.shape-lint] takes select, ignore and exclude, not {key!r}")
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise ValueError(f"{key} in [tool.shape-lint] must be a list of strings, not {value!r}")
        check_selectors(value if key != "exclude" else ())
    return table


def _match(code: str, selectors: Iterable[str]) -> int:
    """Returns how specific the best selector of a code is, and 0 if there is none."""
    fitting = (s for s in selectors if s in ("ALL", code) or (s[-1:] == "-" and code.startswith(s)))
    return max((1 if s == "ALL" else len(s) for s in fitting), default=0)
