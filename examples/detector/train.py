"""Trains a detector of handwritten digits on Spark, and scores it on held-out pictures."""

from __future__ import annotations

import argparse
import math
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import numpy as np
import scenes
import tensorflow.compat.v1 as tf
from network import detection_loss, detections, predict

from tfspark import Adam, Loss, MaxEpoch, Poly, TFDataset, TFOptimizer, init_nncontext

BATCH_SIZE, HELD_OUT = 32, 300


def scale(picture: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(picture, tf.float32) / 255, boxes


def dim(picture: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return picture * tf.random.uniform([], 0.7, 1.1), boxes


def report(prediction: list[np.ndarray], truths: list[np.ndarray]) -> None:
    """A box is found if a detection overlaps it by half."""
    made = found = named = 0
    for *grids, truth in zip(*prediction, truths, strict=True):
        detected = detections(grids)
        made += len(detected)
        for box in truth:
            matches = detected[scenes.overlap(box[1:], detected[:, 1:]) >= 0.5]
            found, named = found + (len(matches) > 0), named + (box[0] in matches[:, 0])
    boxes = sum(map(len, truths))
    print(
        f"{boxes} held-out boxes: recall {found / boxes:.3f}, precision {found / max(made, 1):.3f}"
        f", digit right in {named / max(found, 1):.3f} of those found"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=8000)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, help="default: one for each task slot")
    args = parser.parse_args()
    if min(args.pictures, args.epochs) < 1:
        parser.error("--pictures and --epochs must be at least 1")
    images, labels = scenes.load_digits()
    held = np.arange(len(labels)) % 5 == 0
    held_out = [scenes.scene(images[held], labels[held], n) for n in range(HELD_OUT)]

    sc = init_nncontext("Detector")
    sc.addPyFile(str(Path(scenes.__file__).resolve()))
    numbers = sc.range(HELD_OUT, HELD_OUT + args.pictures)
    dataset = TFDataset.from_rdd(
        numbers.map(partial(scenes.scene, images[~held], labels[~held])),
        names=["picture", "boxes"],
        shapes=[[scenes.SIDE, scenes.SIDE, 1], [None, 5]],
        types=[tf.uint8, tf.float32],
        batch_size=BATCH_SIZE,
        val_rdd=sc.parallelize(held_out, 2),
        seed=0,
    )
    dataset = dataset.map(scale).map(dim, training_only=True)
    pictures, boxes = dataset.tensors[0], dataset.ragged("boxes")
    tf.set_random_seed(0)
    prediction = predict(pictures)
    target = tf.concat([tf.cast(boxes.value_rowids(), tf.float32)[:, None], boxes.values], axis=1)
    steps = args.epochs * math.ceil(args.pictures / BATCH_SIZE)
    optimizer = TFOptimizer(
        detection_loss(prediction, target),
        Adam(2e-3, learningrate_schedule=Poly(1, steps)),
        val_method=Loss(),
        num_workers=args.workers,
    )
    optimizer.optimize(MaxEpoch(args.epochs))
    grids = optimizer.sess.run(prediction, {pictures: [picture / 255 for picture, _ in held_out]})
    report(grids, [truth for _, truth in held_out])


if __name__ == "__main__":
    main()
