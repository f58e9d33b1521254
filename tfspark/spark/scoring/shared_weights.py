"""Keeps one copy of a model's arrays on an executor, which all its Python workers map.

The copy is a memfd, so it is never on a disk, and it goes when the last process drops the model.
"""

from __future__ import annotations

import fcntl
import json
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfspark.distributed.aligned import ALIGNMENT

#: Part of an array: the array's name, the offset in the flattened array, and the elements.
ArrayChunk = tuple[str, int, np.ndarray]
ArraySpecs = Mapping[str, tuple[tuple[int, ...], np.dtype]]


def map_arrays(
    token: str, specs: ArraySpecs, chunks: Callable[[], Iterable[ArrayChunk]]
) -> dict[str, np.ndarray]:
    """Map the arrays that ``token`` names. Only the first process to ask calls ``chunks``."""
    starts, size = {}, 0
    for name, (shape, dtype) in specs.items():
        starts[name] = size
        size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    with _holders_file().open("a+b") as listing:
        fcntl.flock(listing, fcntl.LOCK_EX)
        listing.seek(0)
        holders = {
            path: name
            for path, name in json.loads(listing.read() or "{}").items()
            if _holds(path, name)
        }
        paths = (path for path, name in holders.items() if name == token)
        file = next(filter(None, (_reopened(path, token) for path in paths)), None)
        if file is None:
            file = open(os.memfd_create(token), "r+b")  # noqa: SIM115  (it outlives this call)
            file.truncate(size)
            for name, start, elements in chunks():
                file.seek(starts[name] + start * elements.itemsize)
                file.write(elements.view(np.uint8).data)
            file.flush()
        # TensorFlow copies an array that is not writable. A write here changes no other process.
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        weakref.finalize(memory, file.close)
        holders[f"/proc/{os.getpid()}/fd/{file.fileno()}"] = token
        listing.truncate(0)
        listing.write(json.dumps(holders).encode())
    return {
        name: np.ndarray(shape, dtype, memory, starts[name])
        for name, (shape, dtype) in specs.items()
    }


def _holders_file() -> Path:
    """The executor's list of the descriptors through which its processes hold models."""
    folder = os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(",")[0]
    return Path(folder, f".tfspark-models-{os.geteuid()}.json")


def _holds(path: str, token: str) -> bool:
    try:
        return os.readlink(path) == f"/memfd:{token} (deleted)"
    except OSError:
        return False


def _reopened(path: str, token: str) -> BinaryIO | None:
    """None if the holder has dropped the model since it was checked."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115  (the caller keeps it)
    except OSError:
        return None
    if _holds(f"/proc/self/fd/{file.fileno()}", token):
        return file
    file.close()
    return None
