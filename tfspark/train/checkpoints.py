"""A ``model_dir``: which checkpoints it has, adding one atomically, and finding a sound one."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tfspark.errors import TrainingError
from tfspark.log import warn
from tfspark.train import checkpoint_format
from tfspark.train.checkpoint_format import MANIFEST, WEIGHTS, Damaged
from tfspark.train.state import TrainingState, Values

KEEP = 3


class NoCheckpoint(TrainingError, FileNotFoundError):
    """There is nothing to resume from, as on a job's first run."""


@dataclass(frozen=True, order=True)
class Entry:
    """``<model_dir>/run-<run>/step-<step>``."""

    run: int
    step: int
    path: str


class CheckpointStore:
    """Each training history gets a run folder of its own, so none replaces another's files."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._location = os.fspath(location)
        try:
            self._fs, root = fsspec.core.url_to_fs(self._location)
        except (ImportError, ValueError) as error:
            raise ValueError(f"cannot open {self._location!r}: {error}") from None
        self._root = root.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self._run: int | None = None

    def prepare(self) -> None:
        """Fail before training, not after the first epoch, if the folder cannot be written."""
        try:
            self._fs.makedirs(self._root, exist_ok=True)
            self._fs.pipe_file(f"{self._root}/.writable", b"")
            self._fs.rm_file(f"{self._root}/.writable")
        except OSError as error:
            raise self._unwritable(error) from None

    def carry_on_from(self, loaded: Entry, skipped: list[Entry]) -> None:
        """Go on in the same run folder if ``loaded`` is the newest sound checkpoint here."""
        others = [entry for entry in self._entries() if entry not in skipped]
        self._run = loaded.run if others[-1:] == [loaded] else None

    def save(self, weights: Values, state: TrainingState) -> None:
        try:
            if self._run is None:
                self._run = 1 + max(self._numbered(self._root, "run"), default=0)
            name = f"run-{self._run}/step-{state.position.steps}"
            self._write(f"{self._root}/{name}", weights, state)
            self._replace(
                f"{self._root}/checkpoint", checkpoint_format.pointer(f"{name}/{WEIGHTS}")
            )
            self._prune(state.position.steps)
        except OSError as error:
            raise self._unwritable(error) from None

    def load(self, version: int | None) -> tuple[Values, TrainingState, Entry, list[Entry]]:
        """The newest sound checkpoint (of step ``version``, if given), and the damaged after it."""
        entries = self._entries()
        wanted = [entry for entry in reversed(entries) if version in (None, entry.step)]
        if not wanted:
            steps = ", ".join(map(str, sorted({entry.step for entry in entries})))
            raise NoCheckpoint(
                f"{self._location} has no checkpoint of step {version}; it has {steps}"
                if entries
                else f"{self._location} has no checkpoint; pass the model_dir of an earlier run"
            )
        faults = []
        for index, entry in enumerate(wanted):
            try:
                weights, state = self._read(entry.path)
            except Damaged as fault:
                faults.append(f"the checkpoint {entry.path} is damaged ({fault})")
                continue
            if faults:
                warn(f"{'; '.join(faults)}; using that of step {entry.step}")
            return weights, state, entry, wanted[:index]
        raise TrainingError(f"{'; '.join(faults)}; restore it from a backup, or load another")

    def _entries(self) -> list[Entry]:
        """The complete checkpoints, oldest first. The root may be a run's or a step's folder."""
        if self._fs.exists(f"{self._root}/{MANIFEST}"):
            step = re.search(r"step-(\d+)$", self._root)
            return [Entry(0, int(step[1]) if step else 0, self._root)]
        runs = {0: self._root, **self._numbered(self._root, "run")}
        return sorted(
            Entry(run, step, path)
            for run, folder in runs.items()
            for step, path in self._numbered(folder, "step").items()
            if self._fs.exists(f"{path}/{MANIFEST}")
        )

    def _numbered(self, folder: str, stem: str) -> dict[int, str]:
        self._fs.invalidate_cache(folder)
        paths = self._fs.ls(folder, detail=False) if self._fs.isdir(folder) else []
        matches = (re.search(rf"/{stem}-(\d+)/?$", path) for path in paths)
        return {int(match[1]): match.string.rstrip("/") for match in matches if match}

    def _write(self, folder: str, weights: Values, state: TrainingState) -> None:
        if self._fs.exists(folder):
            self._remove(folder)
        self._fs.makedirs(folder, exist_ok=True)
        if self._is_local:
            manifest = checkpoint_format.write(Path(folder), weights, state)
            for path in Path(folder).iterdir():
                _sync(path)
        else:
            with tempfile.TemporaryDirectory(prefix="tfspark-") as staging:
                manifest = checkpoint_format.write(Path(staging), weights, state)
                for path in Path(staging).iterdir():
                    self._fs.put_file(str(path), f"{folder}/{path.name}")
        self._replace(f"{folder}/{MANIFEST}", manifest)

    def _replace(self, path: str, content: bytes) -> None:
        """Readers see all of the file or none. An object store's uploads are like that anyway."""
        if not self._is_local:
            self._fs.pipe_file(path, content)
            return
        partial = Path(f"{path}.partial")
        partial.write_bytes(content)
        _sync(partial)
        partial.replace(path)
        _sync(partial.parent)

    def _read(self, folder: str) -> tuple[Values, TrainingState]:
        if self._is_local:
            return checkpoint_format.read(Path(folder))
        with tempfile.TemporaryDirectory(prefix="tfspark-") as staging:
            for path in self._fs.find(folder):
                self._fs.get_file(path, f"{staging}/{path.rpartition('/')[2]}")
            return checkpoint_format.read(Path(staging))

    def _prune(self, latest: int) -> None:
        """Keep the last few of this run. Unfinished ones, and damaged later ones, go too."""
        steps = self._numbered(f"{self._root}/run-{self._run}", "step")
        sound = [n for n in steps if n <= latest and self._fs.exists(f"{steps[n]}/{MANIFEST}")]
        for step in steps.keys() - sorted(sound)[-KEEP:]:
            self._remove(steps[step])

    def _remove(self, folder: str) -> None:
        # File by file, the manifest first: ``rm`` would read brackets in the path as a pattern.
        for path in sorted(self._fs.find(folder), key=lambda path: not path.endswith(MANIFEST)):
            self._fs.rm_file(path)
        if self._fs.exists(folder):
            self._fs.rmdir(folder)

    def _unwritable(self, error: OSError) -> TrainingError:
        return TrainingError(
            f"cannot write a checkpoint to {self._location} ({error.strerror or error}); "
            "free some space there, or choose another model_dir"
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
