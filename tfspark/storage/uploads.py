"""Puts new files in place of old ones, so that no failure loses a model or mixes two."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tfspark.storage.error_text import reason

if TYPE_CHECKING:
    from tfspark.storage.location import Location

DRAFT = ".unfinished-"  # starts the name of a folder that an upload fills first
REPLACED = ".replaced-"  # starts the name of a folder that holds old files until new ones are in
# A model in several files is found through one of these, so they are put in place last, in order.
_ENTRY_FILES = (".index", ".json", "saved_model.pb", "checkpoint")


def upload(folder: Location, source: Path) -> None:
    """Copy a local folder's files into ``folder``, so that no mix of old and new files loads.

    Unless each file is new or stands alone, all go to a draft folder before any is replaced.
    """
    files = (str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
    names = sorted(files, key=lambda name: (_entry_rank(name), name))
    model = [name for name in names if name != "checkpoint"]  # which only points at a model
    old = [name for name in model if (folder / name).exists()] if len(model) > 1 else []
    is_direct = folder.is_object_store and not old
    draft = folder if is_direct else folder / f"{DRAFT}{uuid.uuid4().hex[:8]}"
    for name in names:
        (draft / name).parent.make_folder()
        with (folder / name).access():
            folder.fs.put_file(str(source / name), (draft / name).path)
    if is_direct:
        return
    if not folder.is_object_store:
        move_in(folder, {name: draft / name for name in names})
    else:
        with folder.access(f"the new files are whole in {draft}, so save again or copy them"):
            for name in filter(_entry_rank, reversed(old)):
                folder.fs.rm_file((folder / name).path)
            for name in names:
                folder.fs.cp_file((draft / name).path, (folder / name).path)
    draft.remove_folder()


def move_in(folder: Location, files: Mapping[str, Location]) -> None:
    """Move files into ``folder``, under these names and in this order. No file is lost.

    HDFS and others do not rename onto a file, and a model of several files must not be mixed
    with the old one. So the old files step aside first, and come back after a failure.
    """
    kinds = {name: (folder / name).kind() for name in files}
    if folders := [name for name, kind in kinds.items() if kind == "directory"]:
        raise IsADirectoryError(f"{folder / folders[0]} is a folder; choose another path")
    old = [name for name in reversed(kinds) if kinds[name]]
    if len(files) == 1 and old:
        with contextlib.suppress(OSError):  # where this works, it takes one step
            return _move(files[old[0]], folder / old[0])
    aside, begun = folder / f"{REPLACED}{uuid.uuid4().hex[:8]}", []
    moves = [(folder / name, aside / name) for name in old]
    try:
        for source, target in moves + [(file, folder / name) for name, file in files.items()]:
            begun.append((source, target))
            _move(source, target)
    except OSError as error:
        new = list(files.values())[-1].parent
        left = f"it is as it was, and the new files are in {new}"
        try:
            for source, target in reversed(begun):  # the last may or may not have happened
                if target.exists():
                    target.remove_file() if source.exists() else _move(target, source)
            aside.remove_folder()
        except OSError:
            left = f"the old files that it lacks are in {aside}, and the new ones in {new}"
        raise OSError(f"cannot move files into {folder} ({reason(error)}); {left}") from None
    if old:
        aside.remove_folder()


def _move(source: Location, target: Location) -> None:
    target.parent.make_folder()
    with source.access():
        source.fs.mv(source.path, target.path)
    if source.exists():  # fsspec ignores WebHDFS's answer that it did not rename
        raise OSError(f"the file system did not rename {source}")


def _entry_rank(name: str) -> int:
    return max((n for n, end in enumerate(_ENTRY_FILES, 1) if name.endswith(end)), default=0)
