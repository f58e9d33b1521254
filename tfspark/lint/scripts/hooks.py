"""Installs the hooks as soon as the script imports TensorFlow or Keras, and no sooner."""

from functools import cache
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from tfspark.lint.scripts import loops
from tfspark.lint.scripts.script_run import ScriptRun


def install(run: ScriptRun) -> None:
    @cache  # either import may finish first
    def tapes() -> Any:
        from tfspark.lint.scripts.tapes import Tapes

        return Tapes(run)

    def in_keras(keras: ModuleType) -> None:
        from tfspark.lint.scripts.keras_calls import KerasCalls

        KerasCalls(run, keras)
        tapes().watch(keras)

    loops.current.append(run)
    register_post_import_hook(lambda _: tapes().install(), "tensorflow")
    for package in ("keras", "tf_keras"):
        register_post_import_hook(in_keras, package)
