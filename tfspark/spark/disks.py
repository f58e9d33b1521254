"""Spark's scratch folders: keeps them private, and explains a full or read-only disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfspark.errors import DiskError, TFSparkError

# The C library's words, which Python and Java both pass on.
_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_UNWRITABLE = ("Read-only file system", "Failed to create local dir", "Failed to create a temp dir")


def disk_error(disk: str, doing: str, report: str) -> DiskError | None:
    """Returns the error for the report of a failure, if that blames the disk."""
    if any(words in report for words in _FULL):
        return DiskError(
            f"{disk} filled up while {doing}; Spark's scratch folders need room for three copies "
            "of the records: point spark.local.dir at a larger disk, or use more hosts"
        )
    if any(words in report for words in _UNWRITABLE):
        return DiskError(
            f"{disk} is read-only or takes no new files, as found while {doing}; point "
            "spark.local.dir at a disk that can be written"
        )
    return None


def require_writable(folders: str) -> None:
    """Spark needs one of its scratch folders. Without any, its JVM exits with no exception."""
    for folder in folders.split(","):
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"?")
            return
        except OSError as error:
            cause = error.strerror
    raise DiskError(
        f"Spark cannot write to its scratch folder {folders} ({cause}); point spark.local.dir, or "
        "SPARK_LOCAL_DIRS if that is set, at a disk that can be written"
    )


def make_private(folders: str, since: float) -> None:
    """Close the folders for blocks that Spark has just made, which it leaves open to every user."""
    for folder in folders.split(","):
        for blocks in Path(folder).glob("blockmgr-*"):
            with contextlib.suppress(FileNotFoundError):  # another Spark's, which has ended
                found = blocks.stat()
                if found.st_uid == os.geteuid() and found.st_ctime >= since:
                    blocks.chmod(0o700)


@contextlib.contextmanager
def explained(disk: str, doing: str) -> Iterator[None]:
    """PySpark wraps a disk's error in one of pickling, of Py4J or of gRPC."""
    try:
        yield
    except TFSparkError:
        raise
    except Exception as error:
        if (found := disk_error(disk, doing, str(error))) is None:
            raise
        raise found from None
