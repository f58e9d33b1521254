"""Lists the checkpoints in a ``model_dir``, adds one atomically, and loads an intact one."""

import contextlib
import errno
import os
import random
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tfspark.errors import TrainingError
from tfspark.log import warn
from tfspark.storage import Location, PathLike, locate, sync
from tfspark.train import checkpoint_format
from tfspark.train.checkpoint_format import MANIFEST, WEIGHTS, Damaged
from tfspark.train.state import TrainingState, Values

KEEP = 3
_LOCK = ".lock-"
_CONTESTED = "contested"  # marks a run that another job trained beside
_BACK_OFF_SECONDS = 0.2  # the longest pause after two jobs have picked the same new run


class NoCheckpoint(TrainingError, FileNotFoundError):
    """There is nothing to resume from, as on a job's first run."""


@dataclass(frozen=True, order=True)
class Entry:
    """A checkpoint's folder, ``<model_dir>/run-<run>/step-<step>``."""

    run: int
    step: int
    path: Location


class CheckpointStore:
    """Gives each training run a folder of its own, so that no job replaces another's files.

    A save adds to a run only while it holds the run's lock, and only if the run's last checkpoint
    is the one that this store last saved or resumed from. Otherwise it starts a new run.

    If jobs overlap, no run is the newest in a useful sense. The job that notices marks the run with
    the highest number, which ``load`` then does not choose by itself.
    """

    def __init__(self, location: PathLike) -> None:
        self._root = locate(location)
        self._token = uuid.uuid4().hex  # tells this store's temporary files from other jobs'
        self._last: Entry | None = None  # the checkpoint that the next one follows
        self._seen: list[Entry] | None = None  # ``_newest``, when this store last looked
        self._has_warned = False

    def prepare(self) -> None:
        """Fail before training, not after the first epoch, if the folder cannot be written."""
        try:
            self._root.probe()
            self._seen = self._newest() if self._seen is None else self._seen
        except OSError as error:
            raise self._unwritable(error) from None

    def resume_from(self, loaded: Entry | None) -> None:
        """Continue in the same run folder if ``loaded`` is the newest checkpoint here."""
        self._seen = self._newest()
        self._last = loaded if self._seen == [loaded] else None

    def save(self, weights: Values, state: TrainingState) -> None:
        before = self._last
        try:
            has_rival = self._seen not in (None, self._newest())
            saved = None if before is None else self._add(before.run, before, weights, state)
            while saved is None:
                run = 1 + max(self._numbered(self._root, "run"), default=0)
                if (saved := self._add(run, None, weights, state)) is None:
                    time.sleep(random.SystemRandom().random() * _BACK_OFF_SECONDS)
            (newest,) = self._seen = self._newest()
            if newest == saved:
                prefix = f"run-{saved.run}/step-{saved.step}/{WEIGHTS}"
                (self._root / "checkpoint").write_bytes(checkpoint_format.pointer(prefix))
            if is_contested := has_rival or newest != saved:
                (newest.path.parent / _CONTESTED).touch()
        except OSError as error:
            raise self._unwritable(error) from None
        has_moved = before is not None and before.run != saved.run
        if has_moved or (is_contested and not self._has_warned):
            self._has_warned = True
            warn(
                f"another job has written to {self._root}, or was killed while it did; this "
                f"job's checkpoints go to run-{saved.run} there"
            )

    def load(self, version: int | None) -> tuple[Values, TrainingState, Entry]:
        """Read the newest intact checkpoint, of step ``version`` if that is given."""
        entries = self._entries()
        wanted = [entry for entry in reversed(entries) if version in (None, entry.step)]
        if not wanted:
            steps = ", ".join(map(str, sorted({entry.step for entry in entries})))
            raise NoCheckpoint(
                f"{self._root} has no checkpoint of step {version}; it has {steps}"
                if entries
                else f"{self._root} has no checkpoint; pass the model_dir of an earlier run"
            )
        run = wanted[0].run
        if run and (wanted[0].path.parent / _CONTESTED).exists():
            ends = {entry.run: f"run-{entry.run} (step {entry.step})" for entry in entries}
            raise TrainingError(
                f"several jobs wrote to {self._root} at the same time, so it has no one newest "
                f"run; pass the folder of the run to load: {', '.join(list(ends.values())[-5:])}"
            )
        faults = []
        for entry in (each for each in wanted if each.run == run):  # another run is another model
            try:
                with entry.path.reading() as local:
                    weights, state = checkpoint_format.read(Path(local))
            except (Damaged, FileNotFoundError) as fault:
                if entry not in self._entries():  # a running job has replaced it by later ones
                    return self.load(version)
                faults.append(f"the checkpoint {entry.path} is damaged ({fault})")
                continue
            if faults:
                warn(f"{'; '.join(faults)}; using that of step {entry.step}")
            return weights, state, entry
        raise TrainingError(f"{'; '.join(faults)}; restore it from a backup, or load another")

    def _add(
        self, run: int, after: Entry | None, weights: Values, state: TrainingState
    ) -> Entry | None:
        """Write a checkpoint into a run that is empty or ends at ``after``, or else return None."""
        folder, step = self._root / f"run-{run}", state.position.steps
        with self._lock(folder) as is_held:
            last = max(self._complete(folder), default=None)
            if not is_held or last not in (None, after and after.step):
                return None
            self._write(folder / f"step-{step}", weights, state)
            self._last = Entry(run, step, folder / f"step-{step}")
            self._prune(folder)
        return self._last

    @contextlib.contextmanager
    def _lock(self, folder: Location) -> Iterator[bool]:
        """Yield whether this store alone may write in ``folder``.

        Not every file system can create a file exclusively. So each job writes a file of its own
        and then lists the folder: of two that overlap, at least one sees the other and gives way.
        """
        own = f"{_LOCK}{self._token}"
        folder.make_folder()
        (folder / own).touch()
        try:
            names = (child.name for child in folder.children())
            yield not any(name.startswith(_LOCK) and name != own for name in names)
        finally:
            (folder / own).remove_file()

    def _entries(self) -> list[Entry]:
        """List the complete checkpoints, oldest first. The root may be a run or step folder."""
        if (self._root / MANIFEST).exists():
            step = re.search(r"step-(\d+)$", self._root.name)
            return [Entry(0, int(step[1]) if step else 0, self._root)]
        runs = {0: self._root, **self._numbered(self._root, "run")}
        return sorted(
            Entry(run, step, path)
            for run, folder in runs.items()
            for step, path in self._complete(folder).items()
        )

    def _newest(self) -> list[Entry]:
        """The last checkpoint of the run with the highest number, if there is any."""
        for run, folder in sorted(self._numbered(self._root, "run").items(), reverse=True):
            if steps := self._complete(folder):
                return [Entry(run, max(steps), steps[max(steps)])]
        return []

    def _complete(self, folder: Location) -> dict[int, Location]:
        """Return the folders of a run's complete checkpoints, by step."""
        steps = self._numbered(folder, "step")
        return {step: path for step, path in steps.items() if (path / MANIFEST).exists()}

    def _numbered(self, folder: Location, stem: str) -> dict[int, Location]:
        matches = ((re.fullmatch(rf"{stem}-(\d+)", each.name), each) for each in folder.children())
        return {int(match[1]): child for match, child in matches if match}

    def _write(self, folder: Location, weights: Values, state: TrainingState) -> None:
        self._remove(folder)
        with folder.writing() as local:
            Path(local).mkdir()
            manifest = checkpoint_format.write(Path(local), weights, state)
            if folder.is_local:
                for path in Path(local).iterdir():
                    sync(path)
        (folder / MANIFEST).write_bytes(manifest)

    def _prune(self, folder: Location) -> None:
        """Delete all but a run's last ``KEEP`` complete checkpoints."""
        steps = self._numbered(folder, "step")
        for step in steps.keys() - sorted(self._complete(folder))[-KEEP:]:
            self._remove(steps[step])

    def _remove(self, folder: Location) -> None:
        if (folder / MANIFEST).exists():  # first, so that what is left counts as unfinished
            (folder / MANIFEST).remove_file()
        folder.remove_folder()

    def _unwritable(self, error: OSError) -> TrainingError:
        # TensorFlow gives only the text of the system's error.
        is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
        remedy = "free some space there" if is_full else "check the access to it"
        return TrainingError(
            f"cannot write a checkpoint to {self._root} ({error.strerror or error}); "
            f"{remedy}, or choose another model_dir"
        )
