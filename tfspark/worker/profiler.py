"""Profiles some of worker 0's steps with TensorFlow's profiler, and sends the result."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import Profile


class StepProfiler:
    def __init__(self, steps: range, driver: DriverClient) -> None:
        self._steps, self._driver = steps, driver
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def around(self, step: int) -> contextlib.AbstractContextManager[None]:
        return self._profiled(step) if step in self._steps else contextlib.nullcontext()

    def finish(self) -> None:
        """Sends what has been recorded, if anything."""
        if self._folder is not None:
            with self._folder as folder:
                self._folder = None
                tf.profiler.experimental.stop()
                for path in Path(folder).rglob("*.xplane.pb"):
                    self._driver.send(Profile(path.read_bytes()))

    @contextlib.contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(prefix="tfspark-")
            tf.profiler.experimental.start(self._folder.name)
        with tf.profiler.experimental.Trace("train", step_num=step, _r=1):
            yield
        if step == self._steps[-1]:
            self.finish()
