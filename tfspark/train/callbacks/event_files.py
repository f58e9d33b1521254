"""Writes and reads the files of one TensorBoard folder."""

from __future__ import annotations

import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.log import warn
from tfspark.storage import Location, locate

UPLOAD_SECONDS = 5.0
FILE_BYTES = 2**20  # an uploaded file that has reached this size is followed by a new one


def read_events(folder: Location) -> Iterator[tf.Event]:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for file in folder.children():
        if "tfevents" in file.name:
            with file.reading() as path:
                yield from LegacyEventFileLoader(path).Load()


def open_events(folder: Location) -> EventFile | UploadedEvents:
    return EventFile(folder) if folder.is_local else UploadedEvents(folder)


class EventFile:
    """A new file in a local folder."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        # TensorBoard reads a folder's files in the order of their names.
        stamp = f"{time.time():.6f}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        self.path = Path(folder.path, f"events.out.tfevents.{stamp}")
        try:
            folder.make_folder()
            self._writer = tf.io.TFRecordWriter(str(self.path))
        except (OSError, tf.errors.OpError) as error:
            raise _unwritable(folder, error) from None
        self.write([tf.Event(wall_time=time.time(), file_version="brain.Event:2")])

    def write(self, events: Iterable[tf.Event]) -> None:
        try:
            for event in events:
                self._writer.write(event.SerializeToString())
            self._writer.flush()
        except tf.errors.OpError as error:
            raise _unwritable(self._folder, error) from None

    def close(self) -> None:
        del self._writer  # it is flushed, and closes when it is dropped


class UploadedEvents:
    """An object store cannot append, so a thread uploads a local file again as it grows.

    Training neither waits for an upload nor ends with one that fails. The next one makes up for it.
    """

    def __init__(self, folder: Location) -> None:
        try:
            folder.probe()
        except OSError as error:
            raise _unwritable(folder, error) from None
        self._folder, self._staging = folder, tempfile.TemporaryDirectory(prefix="tfspark-")
        self._file = EventFile(locate(self._staging.name))
        self._full: list[Path] = []  # the files that have ended, until they are uploaded
        self._timer: threading.Timer | None = None
        self._writing, self._uploading = threading.Lock(), threading.Lock()
        self._is_closed = False

    def write(self, events: Iterable[tf.Event]) -> None:
        with self._writing:
            if self._file.path.stat().st_size >= FILE_BYTES:
                self._full.append(self._file.path)
                self._file = EventFile(locate(self._staging.name))
            self._file.write(events)
            self._schedule()

    def close(self) -> None:
        with self._writing:
            self._is_closed = True
            if self._timer:
                self._timer.cancel()
        with self._uploading, self._staging:
            try:
                self._upload()
            except OSError as error:
                kept = tempfile.mkdtemp(prefix="tfspark-summaries-")
                shutil.copytree(self._staging.name, kept, dirs_exist_ok=True)
                warn(f"cannot upload the last summaries ({error}); copy them from {kept}")
            self._file.close()

    def _schedule(self) -> None:
        if self._timer is None and not self._is_closed:
            self._timer = threading.Timer(UPLOAD_SECONDS, self._on_time)
            self._timer.daemon = True
            self._timer.start()

    def _on_time(self) -> None:
        with self._uploading:
            if self._is_closed:
                return
            try:
                uploaded = self._upload()
            except OSError:
                uploaded = None
            with self._writing:
                self._timer = None
                if uploaded != (self._file.path, self._file.path.stat().st_size):
                    self._schedule()

    def _upload(self) -> tuple[Path, int]:
        """Upload in order, since TensorBoard leaves a file once it has seen a later one."""
        with self._writing:
            full, path, content = list(self._full), self._file.path, self._file.path.read_bytes()
        for each in full:
            (self._folder / each.name).write_bytes(each.read_bytes())
            self._full.remove(each)
            each.unlink()
        (self._folder / path.name).write_bytes(content)
        return path, len(content)


def _unwritable(folder: Location, error: OSError | tf.errors.OpError) -> TrainingError:
    reason = (error.strerror or error) if isinstance(error, OSError) else error.message
    return TrainingError(f"cannot write summaries to {folder} ({reason}); choose another log_dir")
