"""The environment variables with which TensorFlow runs on an executor."""

import os
from collections.abc import Mapping
from typing import Any

from tfspark.graph.preload import TENSORFLOW_DEFAULTS

# By default glibc returns a step's tensors to the kernel, and faults them in again a step later.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# With huge pages, a table is filled with far fewer faults, and its rows are found sooner.
ALLOCATOR |= {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def worker_environment() -> dict[str, str]:
    """The environment of a worker and its fork server, which reads these variables at start-up."""
    return {**TENSORFLOW_DEFAULTS, **ALLOCATOR, **os.environ, "OPENBLAS_NUM_THREADS": "1"}


def visible_gpus(resources: Mapping[str, Any], environment: Mapping[str, str]) -> str:
    """The task's GPUs as a value for CUDA_VISIBLE_DEVICES, which Spark does not set.

    If the executor itself sees only some GPUs, Spark's addresses are indices into those.
    """
    given = resources["gpu"].addresses if "gpu" in resources else []
    confined = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if all(name.isdigit() and int(name) < len(confined) for name in given):
        given = [confined[int(name)] for name in given]
    return ",".join(given)
