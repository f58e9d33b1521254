"""What the sources do alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tfspark.data.inference import infer
from tfspark.data.options import Options
from tfspark.data.spec import Layout
from tfspark.data.split import Source, Split
from tfspark.data.spool import TRAINING, VALIDATION

Prepared: TypeAlias = tuple[Layout, Mapping[str, Split]]


def by_split(training: Any, validation: Any) -> dict[str, Any]:
    return {TRAINING: training} | ({} if validation is None else {VALIDATION: validation})


def splits_of(
    given: Mapping[str, Any], source: Callable[[str, Any], Source], stored: Layout, options: Options
) -> dict[str, Split]:
    return {
        name: Split(name, source(name, each), stored, options.transforms.get(name))
        for name, each in given.items()
    }


def prepared(own: Layout, splits: Mapping[str, Split], options: Options) -> Prepared:
    """For a source whose records have the layout ``own``, unless a transform changes it."""
    if not options.transforms:
        return own, splits
    return options.declared or infer(splits.values(), own), splits


def path_list(given: Any) -> list[str]:
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths or not all(
        isinstance(path, str | os.PathLike) and str(path).strip() for path in paths
    ):
        raise TypeError(f"expected a path or a list of paths, not {given!r:.80}")
    return [os.fspath(path) for path in paths]
