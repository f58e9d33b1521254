"""spark-tensorflow-distributor, with a hand-written step: Keras 3's ``fit`` fails under it."""

from __future__ import annotations

import argparse
import time
from typing import Any

import peer
import workload


def train(args: argparse.Namespace, folder: str) -> peer.Trained:
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    batch = workload.BATCH[args.model]
    with strategy.scope():
        model = peer.keras_model(args.model)
        optimizer = tf.keras.optimizers.Adam(workload.LEARNING_RATE)
        optimizer.build(model.trainable_variables)

    def replica_step(images: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_sum(each) / batch
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = tf.function(lambda source: strategy.run(replica_step, next(source)))
    source = iter(
        strategy.distribute_datasets_from_function(
            lambda context: peer.batches(args, folder, context.input_pipeline_id)
        )
    )
    seconds = []
    for _ in range(args.epochs):
        started = time.perf_counter()
        for _ in range(args.records // batch):
            step(source)
        seconds.append(time.perf_counter() - started)
    return model.get_weights(), seconds


def launch(args: argparse.Namespace, folder: str) -> peer.Trained:
    from spark_tensorflow_distributor import MirroredStrategyRunner

    runner = MirroredStrategyRunner(
        num_slots=workload.WORKERS, use_gpu=False, use_custom_strategy=True
    )
    return runner.run(train, args=args, folder=folder)


if __name__ == "__main__":
    peer.measure(launch)
