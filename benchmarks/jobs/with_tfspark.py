"""tfspark. A second ``optimize()``, of one step, shows what a later call costs."""

from __future__ import annotations

import time

import graphs
import tensorflow.compat.v1 as tf
import workload

from tfspark import SGD, Adam, MaxEpoch, MaxIteration, TFDataset, TFOptimizer


def main() -> None:
    args = workload.arguments()
    rdd = workload.cached_rdd(args)
    images, labels = workload.load(args, "t10k")
    batch = workload.BATCH[args.model]

    started = time.perf_counter()
    dataset = TFDataset.from_rdd(rdd, None, [images.shape[1:], []], [images.dtype, tf.int32], batch)
    x, y = dataset.tensors
    logits = graphs.logits(args.model, x)
    method = (SGD if args.model in workload.TABLE_ROWS else Adam)(workload.LEARNING_RATE)
    # The floor and the peers also give batch norm each worker's own rows.
    options = {"num_workers": workload.WORKERS, "sync_batch_norm": False, "progress": False}
    optimizer = TFOptimizer(graphs.loss(logits, y), method, **options)
    history = optimizer.optimize(MaxEpoch(args.epochs))
    seconds = [epoch["seconds"] for epoch in history.epochs]
    results = {"outside_s": time.perf_counter() - started - sum(seconds)}
    results |= {f"{phase}_share": spent / sum(seconds) for phase, spent in history.timing.items()}
    if args.model in ("mlp", "lenet"):
        results["accuracy"] = (optimizer.sess.run(logits, {x: images}).argmax(1) == labels).mean()

    started = time.perf_counter()
    (later,) = optimizer.optimize(MaxIteration(args.epochs * args.records // batch + 1)).epochs
    results["later_outside_s"] = time.perf_counter() - started - later["seconds"]
    workload.report(args, seconds, **results)


if __name__ == "__main__":
    main()
