"""Makes the old modules of ``paths`` importable."""

from __future__ import annotations

import dis
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from tfspark.compat.paths import ADVICE, MODULES, USUAL_ADVICE

_ROOTS = ("zoo", "bigdl")


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _exists(module: str) -> bool:
    return any(f"{known}.".startswith(f"{module}.") for known in MODULES)


def _not_offered(path: str) -> str:
    advice = next((ADVICE[part] for part in path.split(".")[::-1] if part in ADVICE), USUAL_ADVICE)
    return f"{path} is not offered by tfspark; {advice}"


class _OldModule(ModuleType):
    @property
    def __all__(self) -> list[str]:
        return list(MODULES.get(self.__name__, ()))

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if source := MODULES.get(self.__name__, {}).get(name):
            module, _, attribute = source.partition(":")
            return getattr(importlib.import_module(f"tfspark.{module}".rstrip(".")), attribute)
        if _exists(path):
            return importlib.import_module(path)
        # ``from module import name`` would put its own words in place of an AttributeError's.
        kind = ImportError if _is_importing(sys._getframe(1)) else AttributeError
        raise kind(_not_offered(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """A function on an RDD may name this module, which executors do not have."""
        names = MODULES.get(self.__name__, {})
        plain = [name for name, source in names.items() if source.startswith("compat.datasets:")]
        return SimpleNamespace, (), {name: getattr(self, name) for name in plain}


def _is_importing(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ROOTS:
            return None
        if not _exists(name):
            raise ModuleNotFoundError(_not_offered(name), name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
