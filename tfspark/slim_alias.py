"""Lets TensorFlow find the TF 1 layers that tf-slim's ``batch_norm`` needs.

TensorFlow imports ``tf_keras.legacy_tf_layers`` on first use, but tf-keras ships that package as
``tf_keras.src.legacy_tf_layers``. The finder below is asked last, so it does nothing where the
real module exists, and it imports nothing until TensorFlow asks.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_WANTED = "tf_keras.legacy_tf_layers"
_SHIPPED = "tf_keras.src.legacy_tf_layers"


class _AliasImporter:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _WANTED and not name.startswith(_WANTED + "."):
            return None
        # An empty search path sends submodules here too, so that none is executed twice.
        return ModuleSpec(name, self, is_package=name == _WANTED)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        shipped = importlib.import_module(module.__name__.replace(_WANTED, _SHIPPED))
        if module.__name__ != _WANTED:
            sys.modules[module.__name__] = shipped


def install() -> None:
    sys.meta_path.append(_AliasImporter())
