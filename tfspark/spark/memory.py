"""What training needs of an executor's container, and whether one was killed for lack of it."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tfspark.compiler.step_spec import StepSpec
from tfspark.errors import ClusterError
from tfspark.graph.variable_specs import VariableSpec
from tfspark.log import warn
from tfspark.settings import spark_bytes
from tfspark.spark import capacity, hadoop
from tfspark.spark.backend import Backend

_GB = 1 << 30
_OVERHEAD = "spark.executor.memoryOverhead"
_KILLED = re.compile(r"by YARN for exceeding (\w+) memory limits\.\s*([^\n]*? used)?|OOMKilled")


@dataclass(frozen=True)
class Need:
    """The bytes outside an executor's heap, as YARN sums them. Activations come on top."""

    physical: float
    virtual: float

    @classmethod
    def of(cls, workers: int, weights: int, other_variables: int) -> "Need":
        """The figures are measured, and docs/clusters.md has them too."""
        model = 5 * weights + 2 * other_variables
        return cls(
            physical=0.8 * _GB + workers * (0.7 * _GB + model),
            virtual=4.2 * _GB + workers * (5.7 * _GB + 1.5 * model),
        )


def has_containers(backend: Backend) -> bool:
    return backend.master.startswith(("yarn", "k8s://"))


def warn_if_short(backend: Backend, workers: int, step: StepSpec) -> None:
    """It is only a warning, since an idle heap leaves room, and not every cluster has limits."""
    if not has_containers(backend):
        return
    weights = sum(_bytes(each) for each in step.stored if each.name in step.weights)
    own_rows = sum(_bytes(shard.whole) for shard in step.split.shards) // workers
    others = sum(map(_bytes, step.stored)) - weights + own_rows
    conf = backend.conf()
    workers = min(workers, capacity.executor_slots(conf, int(conf.get("spark.executor.cores", 1))))
    need = Need.of(workers, weights, others)
    if advice := shortage(conf, need, _virtual_ratio(backend)):
        warn(f"an executor with {workers} worker{'s' * (workers > 1)} {advice}")


def shortage(conf: Mapping[str, str], need: Need, virtual_ratio: float | None) -> str | None:
    """``virtual_ratio`` is the address space that YARN allows for each byte of a container."""
    heap = spark_bytes(conf.get("spark.executor.memory", "1g"))
    factor = conf.get(f"{_OVERHEAD}Factor", conf.get("spark.kubernetes.memoryOverheadFactor", 0.1))
    least = spark_bytes(conf.get("spark.executor.minMemoryOverhead", "384m"))
    overhead = (
        spark_bytes(conf[_OVERHEAD]) if _OVERHEAD in conf else max(least, float(factor) * heap)
    )
    for_python = spark_bytes(conf.get("spark.executor.pyspark.memory", "0"))
    wanted, why = need.physical - for_python, ""
    if virtual_ratio and (more := (heap + need.virtual) / virtual_ratio - heap) > need.physical:
        wanted = more - for_python
        why = " to stay within YARN's limit on virtual memory (yarn.nodemanager.vmem-check-enabled)"
    if overhead >= wanted:
        return None
    return (
        f"needs about {wanted / _GB:.1f} GB of memory overhead{why}, and has {overhead / _GB:.1f} "
        f"GB, so it may be killed; set {_OVERHEAD}={math.ceil(wanted / _GB)}g or more"
    )


def require_no_kill(backend: Backend, executors: Iterable[str], seconds: float = 0) -> None:
    """Raises if one of these executors was killed for memory, as its successor would be too.

    Spark learns the reason only some ``seconds`` after an executor has gone. A Spark Connect
    client cannot ask for it.
    """
    if not has_containers(backend):
        return
    deadline = time.monotonic() + seconds
    for executor in executors:
        while (reason := backend.removal_reason(executor)) is None and time.monotonic() < deadline:
            time.sleep(0.2)
        if error := kill_error(f"executor {executor}", reason or ""):
            raise error from None


def kill_error(executor: str, report: str) -> ClusterError | None:
    """The error for Spark's ``report`` of a lost executor, if that was killed for memory."""
    if not (found := _KILLED.search(report)):
        return None
    kind, used = found.groups()
    how = f"YARN killed {executor} for using too much {kind} memory"
    how = how if kind else f"Kubernetes killed {executor} for using too much memory"
    other = "lower batch_size, or give each executor fewer workers by spark.task.cpus"
    if kind == "virtual":
        other = "or have the cluster set yarn.nodemanager.vmem-check-enabled=false"
    return ClusterError(f"{how}{f' ({used})' if used else ''}; raise {_OVERHEAD}, {other}")


def _virtual_ratio(backend: Backend) -> float | None:
    """As the driver's copy of the cluster's settings has it."""
    if backend.master != "yarn" or (conf := hadoop.configuration()) is None:
        return None
    conf.addResource("yarn-site.xml")
    is_checked = conf.getBoolean("yarn.nodemanager.vmem-check-enabled", True)
    return float(conf.get("yarn.nodemanager.vmem-pmem-ratio", "2.1")) if is_checked else None


def _bytes(variable: VariableSpec) -> int:
    bits = re.search(r"\d+", variable.dtype)
    return math.prod(variable.shape) * (int(bits[0]) // 8 if bits else 1)
