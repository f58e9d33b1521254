"""Times the shape checker: python benchmarks/shape_lint.py

It exits with 1 if resnet_v1_200 takes over 3 s, if the time for each op grows with the graph, or
if `shape-lint --help` takes over 0.5 s.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from tfspark import check_shapes, lint  # isort: skip  (it mends tf-slim)

import tensorflow.compat.v1 as tf
import tf_slim as slim
from tf_slim.nets import resnet_v1

REPEATS = 5
MOST_SECONDS = 3.0
MOST_HELP_SECONDS = 0.5
MOST_GROWTH = 1.5  # in the time for each op, from the second graph to the largest


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def inputs(*record: int) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.placeholder(tf.float32, [None, *record]), tf.placeholder(tf.int32, [None])


def resnet() -> float:
    with tf.Graph().as_default() as graph:
        x, y = fed = inputs(64, 64, 3)
        with slim.arg_scope(resnet_v1.resnet_arg_scope()):
            logits, _ = resnet_v1.resnet_v1_200(x, num_classes=5, is_training=True)
        right = tf.losses.sparse_softmax_cross_entropy(y, tf.squeeze(logits, [1, 2]))
        wrong = tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y[:, None]), logits)
    assert not check_shapes(right) and check_shapes(wrong)
    print(f"resnet_v1_200, {len(graph.get_operations()):,} ops")
    jobs = {
        "check_shapes, correct": lambda: check_shapes(right),
        "check_shapes, wrong rank": lambda: check_shapes(wrong),
        "TFOptimizer's check": lambda: lint.preflight(
            right, inputs=fed, constants={}, batch_sizes=[16]
        ),
    }
    seconds = {name: median_seconds(job) for name, job in jobs.items()}
    for name, taken in seconds.items():
        print(f"  {name:26}{taken:6.2f} s")
    return max(seconds.values())


def microseconds_per_op(layers: int) -> float:
    """Of a residual net, whose paths from input to loss double with every layer."""
    with tf.Graph().as_default() as graph:
        x, y = inputs(8)
        for layer in range(layers):
            x += tf.nn.relu(tf.matmul(x, tf.Variable(tf.zeros([8, 8]), name=f"w{layer}")))
        loss = tf.losses.sparse_softmax_cross_entropy(y, x)
    ops, seconds = len(graph.get_operations()), median_seconds(lambda: check_shapes(loss))
    print(f"  {ops:7,} ops {seconds:6.2f} s {seconds / ops * 1e6:5.0f} us an op")
    return seconds / ops * 1e6


def main() -> int:
    warnings.simplefilter("ignore")  # slim's, on deprecated layers
    tf.logging.set_verbosity(tf.logging.ERROR)
    command = [shutil.which("shape-lint", path=sysconfig.get_path("scripts")), "--help"]
    helping = median_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"shape-lint --help           {helping:6.2f} s")
    slowest = resnet()
    print("a residual net of growing depth")
    rates = [microseconds_per_op(layers) for layers in (250, 500, 1000, 2000, 4000)]
    met = slowest <= MOST_SECONDS and helping <= MOST_HELP_SECONDS
    return 0 if met and rates[-1] <= MOST_GROWTH * rates[1] else 1


if __name__ == "__main__":
    sys.exit(main())
