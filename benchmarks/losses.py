"""Times LeNet's step under losses that mix records, against its step under a plain mean.

It also times ResNet-50 with batch norm over the whole batch, against each worker's own.
The variants take turns in one local Spark, and each ratio compares times from the same round.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow.compat.v1 as tf

sys.path.insert(0, str(Path(__file__).resolve().parent / "jobs"))

import graphs
import workload

from tfspark import Adam, MaxEpoch, TFDataset, TFOptimizer, init_nncontext


def rmse(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(logits - tf.one_hot(labels, 10))))


def masked(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    mask = tf.cast(labels > 0, tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_sum(losses * mask) / (tf.reduce_sum(mask) + 1e-3)


def contrastive(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Draws the records of one class together, and pushes the rest of the batch away."""
    unit = tf.math.l2_normalize(logits, 1)
    others = 1 - tf.eye(tf.shape(labels)[0])
    scores = tf.nn.log_softmax(tf.matmul(unit, unit, transpose_b=True) * 5 - 1e9 * (1 - others))
    alike = tf.cast(tf.equal(labels[:, None], labels[None]), tf.float32) * others
    return -tf.reduce_sum(scores * alike) / tf.reduce_sum(alike)


Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
LOSSES: dict[str, Loss] = {
    "plain mean": graphs.loss,
    "RMSE": rmse,
    "masked": masked,
    "in-batch contrastive": contrastive,
}


def compare(args: argparse.Namespace, variants: dict[str, tuple[Loss, bool]]) -> None:
    """A variant is a loss, and whether batch norm is synchronised. The first is the reference."""
    batch = workload.BATCH[args.model]
    dataset, optimizers = TFDataset.from_ndarrays(workload.load(args), batch), {}
    for name, (loss, is_synchronised) in variants.items():
        with tf.Graph().as_default():
            images, labels = dataset.tensors
            value = loss(graphs.logits(args.model, images), labels)
            options = {"sync_batch_norm": is_synchronised, "progress": False}
            optimizers[name] = TFOptimizer(value, Adam(), **options)

    step_ms: dict[str, list[float]] = {name: [] for name in variants}
    for number in range(1, args.rounds + 1):
        for name, optimizer in optimizers.items():
            _, *epochs = optimizer.optimize(MaxEpoch(4 * number)).epochs  # the first warms up
            seconds = statistics.median(epoch["seconds"] for epoch in epochs)
            step_ms[name].append(1000 * seconds * batch / args.records)

    reference = next(iter(variants))
    print(f"| {args.model} | Step, ms | Times the {reference} |\n|---|---|---|")
    for name, own in step_ms.items():
        ratios = [a / b for a, b in zip(own, step_ms[reference], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):.0f} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=workload.FASHION_MNIST)
    parser.add_argument("--only", choices=["lenet", "resnet50"])
    args = parser.parse_args()
    init_nncontext({"spark.master": f"local[{workload.WORKERS}]", "spark.ui.enabled": "false"})
    batch_norms = {"worker's own": (graphs.loss, False), "whole batch's": (graphs.loss, True)}
    losses = {name: (loss, True) for name, loss in LOSSES.items()}
    for model, records, variants in [("lenet", 3072, losses), ("resnet50", 128, batch_norms)]:
        if args.only in (None, model):
            compare(argparse.Namespace(**vars(args), model=model, records=records), variants)


if __name__ == "__main__":
    main()
