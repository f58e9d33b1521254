"""The floor: bare TensorFlow processes that do a worker's step and exchange nothing.

It is as quick as we can make it: one session call a step, by the same private shortcut and with
the same thread settings and kernels as tfspark's workers. With LOCK_STEP set, each process spins
after a step until the others have finished it. No synchronous trainer that repeats the update can
beat that.
"""

from __future__ import annotations

import argparse
import multiprocessing
import multiprocessing.connection
import os
import time
from typing import Any

import numpy as np
import workload


def train(args: argparse.Namespace, rank: int, barrier: Any, steps: Any, results: Any) -> None:
    import graphs
    import tensorflow.compat.v1 as tf

    from tfspark.graph.node_index import NodeIndex
    from tfspark.graph.onednn import mark_small_feature_maps, pad_small_feature_maps
    from tfspark.graph.session import make_callable

    images, labels = (array[rank :: workload.WORKERS].copy() for array in workload.load(args))
    rows = workload.BATCH[args.model] // workload.WORKERS
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    with tf.Graph().as_default() as graph:
        x, y = (tf.placeholder(array.dtype, [None, *array.shape[1:]]) for array in (images, labels))
        loss = graphs.loss(graphs.logits(args.model, x), y)
        minimize = tf.train.AdamOptimizer(workload.LEARNING_RATE).minimize(loss)
        update = tf.group(minimize, *tf.get_collection(tf.GraphKeys.UPDATE_OPS))
        initializer = tf.global_variables_initializer()
    mark_small_feature_maps(graph_def := graph.as_graph_def(), graph)
    pad_small_feature_maps(NodeIndex(graph_def))
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        session.run(initializer.name)
        step = make_callable(session, [x.name, y.name], [loss.name], [update.name])
        seconds, is_in_lock_step = [], "LOCK_STEP" in os.environ
        for epoch in range(args.epochs):
            order = np.random.default_rng(epoch).permutation(len(labels))
            barrier.wait()
            started = time.perf_counter()
            for batch in order.reshape(-1, rows):
                step(images.take(batch, 0), labels.take(batch, 0))
                if is_in_lock_step:
                    steps[rank] += 1
                    while min(steps) < steps[rank]:
                        pass
            seconds.append(time.perf_counter() - started)
    results.put(seconds)


def main() -> None:
    args = workload.arguments()
    barrier, results = (
        multiprocessing.Barrier(workload.WORKERS, timeout=600),
        multiprocessing.Queue(),
    )
    steps = multiprocessing.RawArray("q", workload.WORKERS)
    own = ((args, rank, barrier, steps, results) for rank in range(workload.WORKERS))
    workers = [multiprocessing.Process(target=train, args=each, daemon=True) for each in own]
    for worker in workers:
        worker.start()
    multiprocessing.connection.wait([worker.sentinel for worker in workers])
    each = [results.get(timeout=60) for _ in workers]  # unless the first to end has failed
    workload.report(args, np.mean(each, axis=0).tolist())


if __name__ == "__main__":
    main()
