"""Devices: clears placements that would not hold elsewhere, and checks for a task's GPU."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfspark.errors import ClusterError
from tfspark.graph.graph_defs import reachable_nodes
from tfspark.log import warn

_CPU = "/device:CPU:0"


def make_portable(graph_def: tf.GraphDef) -> None:
    """Keep ops that are pinned to the CPU there, and clear other devices with a warning."""
    for node in graph_def.node:
        node.attr.pop("_class", None)  # colocation hints, which may name ops that were pruned
    cleared = []
    for node in reachable_nodes(graph_def):
        if not node.device:
            continue
        spec = tf.DeviceSpec.from_string(node.device)
        is_cpu = spec.device_type == "CPU" and spec.job is None and spec.task is None
        # TensorFlow sets this job on the ops that it colocates with an eager variable.
        is_automatic = spec.job == "localhost" and not spec.device_index
        if not (is_cpu or is_automatic):
            cleared.append((node.name, node.device))
        node.device = _CPU if is_cpu else ""
    if cleared:
        name, device = cleared[0]
        warn(
            f"tf.device({device!r}) on {name!r} is ignored: each task runs the whole model on the "
            "GPU that Spark gives it (spark.task.resource.gpu.amount), or else on the CPU; "
            "remove that tf.device"
        )


def require_gpu(session: tf.Session, gpu: str) -> None:
    """Refuse to run on the CPU in a task to which Spark gave ``gpu``. An empty one means none."""
    if gpu and not any(device.device_type == "GPU" for device in session.list_devices()):
        session.close()
        raise ClusterError(
            f"Spark gave the task the GPU {gpu}, but TensorFlow cannot see it; install "
            "tensorflow[and-cuda] and NVIDIA's driver on the executors, or unset "
            "spark.task.resource.gpu.amount to run on the CPU"
        )
