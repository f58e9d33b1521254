"""What Spark's configuration says about the number of task slots."""

import re
from collections.abc import Mapping

from tfspark.spark.backend import Backend


def is_dynamic(backend: Backend) -> bool:
    enabled = backend.conf().get("spark.dynamicAllocation.enabled", "false")
    return enabled.lower() == "true" and not backend.is_local  # local mode ignores the setting


def most_slots(backend: Backend) -> int | None:
    """The task slots that Spark has once all its executors are there, or None if unknown."""
    conf, master = backend.conf(), backend.master
    if backend.is_local:
        if threads := re.match(r"local(?:\[\s*(\d+)|$)", master):
            return executor_slots(conf, int(threads[1] or 1))
        return (
            None
            if "spark.default.parallelism" in conf
            else executor_slots(conf, backend.parallelism())
        )
    cores = int(conf.get("spark.executor.cores", 0))
    limits = []
    if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
        cores = cores or int(cluster[2])
        limits.append(int(cluster[1]) * (int(cluster[2]) // cores))
    elif master.startswith(("yarn", "k8s://")):
        cores = cores or 1
        if not is_dynamic(backend) and "spark.executor.instances" in conf:
            limits.append(int(conf["spark.executor.instances"]))
    if not cores:
        return None
    if master.startswith(("spark://", "local-cluster")) and "spark.cores.max" in conf:
        limits.append(int(conf["spark.cores.max"]) // cores)
    if is_dynamic(backend) and "spark.dynamicAllocation.maxExecutors" in conf:
        limits.append(int(conf["spark.dynamicAllocation.maxExecutors"]))
    return min(limits) * executor_slots(conf, cores) if limits else None


def executor_slots(conf: Mapping[str, str], cores: int) -> int:
    """The tasks that one executor can run, by its cores and by resources such as GPUs."""
    limits = [int(cores / float(conf.get("spark.task.cpus", "1")))]
    for key, amount in conf.items():
        if name := re.fullmatch(r"spark\.task\.resource\.(.+)\.amount", key):
            owned, needed = conf.get(f"spark.executor.resource.{name[1]}.amount"), float(amount)
            if owned and needed:
                limits.append(
                    int(owned) * int(1 / needed) if needed < 1 else int(owned) // int(needed)
                )
    return min(limits)
