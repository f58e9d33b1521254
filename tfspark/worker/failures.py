"""Turns a worker's exception into one short message for the driver."""

import errno
import re
import resource

from tfspark.distributed.communicator import CollectiveError
from tfspark.distributed.messages import Failed, PeerLost
from tfspark.errors import ClusterError, TFSparkError, TrainingError


class NotFinite(Exception):
    """A weight is not finite, so no snapshot is sent."""


def failure_message(error: Exception, worker: str, doing: str) -> Failed | PeerLost:
    if isinstance(error, CollectiveError):
        return PeerLost(f"{worker} lost touch with another worker ({error})")
    if isinstance(error, TFSparkError):
        return Failed.of(error)
    # TensorFlow's errors have a ``message``, whose later lines name the op for the driver.
    detail = str(getattr(error, "message", error))
    lines = [line.strip() for line in detail.splitlines()]
    cause = next((line for line in lines if line and "root error(s) found" not in line), "")
    cause = re.sub(r"\{\{function_node [^}]*\}\} ?|^\(0\) [A-Z_]+: ", "", cause)
    cause = f"{type(error).__name__}: {cause[:300]}{'...' * (len(cause) > 300)}"
    cannot_map = getattr(error, "errno", None) == errno.ENOMEM
    if cannot_map or isinstance(error, MemoryError) or "ResourceExhausted" in type(error).__name__:
        text = f"{worker} ran out of memory ({cause}); {memory_remedy()}"
        return Failed.of(ClusterError(text), detail)
    return Failed.of(TrainingError(f"{doing} failed in {worker} with {cause}"), detail)


def memory_remedy() -> str:
    if has_address_limit():
        return (
            "unset spark.executor.pyspark.memory, which also counts TensorFlow's libraries and "
            "the records mapped from disk, and use spark.executor.memoryOverhead"
        )
    return (
        "lower batch_size, or give the executors more memory outside the JVM "
        "(spark.executor.memoryOverhead)"
    )


def has_address_limit() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
