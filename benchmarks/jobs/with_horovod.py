"""Horovod on Spark, over Gloo, with Keras 2's ``fit``."""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
import peer
import workload


def train(args: argparse.Namespace, folder: str) -> peer.Trained:
    import horovod.tensorflow.keras as hvd
    from tensorflow import keras

    hvd.init()
    model = peer.keras_model(args.model)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.Adam(workload.LEARNING_RATE))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    records = peer.batches(args, folder, hvd.rank())
    marks = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    model.fit(
        records,
        epochs=args.epochs,
        steps_per_epoch=args.records // workload.BATCH[args.model],
        callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0), clock],
        verbose=0,
    )
    return model.get_weights(), np.diff(marks).tolist()


def launch(args: argparse.Namespace, folder: str) -> peer.Trained:
    import horovod.spark

    options = {"use_gloo": True, "nics": {"lo"}, "stdout": sys.stderr, "stderr": sys.stderr}
    return horovod.spark.run(train, (args, folder), num_proc=workload.WORKERS, **options)[0]


if __name__ == "__main__":
    peer.measure(launch)
