"""Loads a model on its task's GPU, in a Python worker that Spark reuses for other code.

CUDA reads ``CUDA_VISIBLE_DEVICES`` once in a process, so setting it here would hide GPUs from
every later task. The session's configuration chooses the GPU instead.
"""

import os

import tensorflow.compat.v1 as tf

from tfspark.compiler.extraction import open_session
from tfspark.compiler.inference_graph import InferenceGraph
from tfspark.graph.devices import require_gpu
from tfspark.graph.session import worker_config

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def open_session_on(gpu: str, net: InferenceGraph, threads: int) -> tf.Session:
    """Load ``net`` on ``gpu``, an entry of ``CUDA_VISIBLE_DEVICES``, or on the CPU if empty."""
    session = _open_session_on(gpu, net, threads)
    require_gpu(session, gpu)
    return session


def _open_session_on(gpu: str, net: InferenceGraph, threads: int) -> tf.Session:
    config, before = worker_config(threads), os.environ.get(_VISIBLE)
    listed = (before or "").split(",")
    if not gpu:
        config.device_count["GPU"] = 0
        return open_session(net, config)
    if gpu in listed or (gpu.isdigit() and before is None):
        index = listed.index(gpu) if gpu in listed else int(gpu)
        # Not ``visible_device_list``, which must be the same for every session of a process.
        config.device_count["GPU"] = index + 1
        return open_session(net, config, f"/device:GPU:{index}")
    os.environ[_VISIBLE] = gpu  # only CUDA can look up a UUID
    try:
        return open_session(net, config)
    finally:
        del os.environ[_VISIBLE]
        os.environ.update({} if before is None else {_VISIBLE: before})
