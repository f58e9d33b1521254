"""Configures sessions, and runs part of a graph many times at the least cost."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

Run = Callable[..., list[np.ndarray]]

# Which 32-bit word of Linux's fenv_t is the control register, and its flush-to-zero bits.
_CONTROL = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
_Environment = ctypes.c_uint32 * 8
_libc = ctypes.PyDLL(None)
_CAN_FLUSH = (
    platform.system() == "Linux" and platform.machine() in _CONTROL and hasattr(_libc, "fesetenv")
)


def new_session(graph: tf.Graph, config: tf.ConfigProto | None = None) -> tf.Session:
    if config is None:
        config = tf.ConfigProto(allow_soft_placement=True)
        config.gpu_options.allow_growth = True  # local workers share the driver's GPUs
    return tf.Session(graph=graph, config=config)


def worker_config(threads: int) -> tf.ConfigProto:
    # With one thread, -1 runs the ops on the calling thread, which saves a thread switch per run.
    single = -1 if _CAN_FLUSH else 1
    return tf.ConfigProto(
        intra_op_parallelism_threads=threads,
        inter_op_parallelism_threads=single if threads == 1 else 2,
        allow_soft_placement=True,
        gpu_options=tf.GPUOptions(allow_growth=True),  # Spark may give several tasks one GPU
    )


def make_callable(
    session: tf.Session, feeds: Iterable[str], fetches: Iterable[str], targets: Iterable[str] = ()
) -> Run:
    """Return a function that takes an array of the exact dtype for each feed, and runs the graph.

    Uses a private TensorFlow API: the public ``make_callable`` falls back on ``run`` as soon as
    there is a feed, and for a small model that overhead is a large part of the step.
    """
    options = CallableOptions(feed=feeds, fetch=fetches, target=targets)
    if not options.fetch and not options.target:
        return lambda *_: []
    run = session._make_callable_from_options(options)
    return _flush_denormals(run) if _CAN_FLUSH else run


def _flush_denormals(run: Run) -> Run:
    """Treat denormal numbers as zero while ``run`` runs, as TensorFlow's thread pools do.

    A session that runs ops on the calling thread does not. Arithmetic on a denormal is a hundred
    times slower, and Adam's averages for a dead unit decay into denormals.
    """
    word, bits = _CONTROL[platform.machine()]

    def call(*arguments: Any) -> list[np.ndarray]:
        environment = _Environment()
        _libc.fegetenv(environment)
        previous = environment[word]
        environment[word] |= bits
        _libc.fesetenv(environment)
        try:
            return run(*arguments)
        finally:
            environment[word] = previous
            _libc.fesetenv(environment)

    return call
