"""An epoch of JPEGs with ``tf.image`` augmentation: one tf.data pipeline, in Keras and on Spark.

Each run is a process of its own. The first epoch also traces and starts, so it is not counted.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import keras
import numpy as np
import tensorflow as tf

DISTINCT, STORED, LOADED, CROPPED, BATCH = 200, 320, 144, 128, 64


def write_pictures(root: Path, counts: list[int]) -> None:
    """A folder of two classes for each count. They are links to a few files, to save the disk."""
    rng = np.random.default_rng(0)
    for number in range(DISTINCT):
        picture = tf.image.resize(rng.uniform(0, 255, (40, 40, 3)), (STORED, STORED))
        tf.io.write_file(f"{root}/{number}.jpg", tf.io.encode_jpeg(tf.cast(picture, tf.uint8)))
    for count in counts:
        for number in range(count):
            (folder := root / str(count) / str(number % 2)).mkdir(parents=True, exist_ok=True)
            os.link(root / f"{number % DISTINCT}.jpg", folder / f"{number}.jpg")


def augment(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.random_flip_left_right(tf.image.random_crop(image, (CROPPED, CROPPED, 3)))
    image = tf.image.random_contrast(tf.image.random_brightness(image / 255, 0.2), 0.8, 1.2)
    return image, label


def train(trainer: str, folder: str, epochs: int) -> dict[str, Any]:
    pictures = keras.utils.image_dataset_from_directory(
        folder, image_size=(LOADED, LOADED), batch_size=None, verbose=False
    )
    pipeline = pictures.map(augment, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    model = keras.Sequential(
        [
            keras.Input((CROPPED, CROPPED, 3)),
            keras.layers.Conv2D(16, 4, strides=4, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    options = {"epochs": epochs, "callbacks": [clock], "verbose": 0}
    if trainer == "Keras":
        model.fit(pipeline, shuffle=False, **options)
    else:
        from tfspark import KerasModel, init_nncontext

        init_nncontext({"spark.master": "local[2]", "spark.ui.enabled": "false"})
        KerasModel(model).fit(pipeline, distributed=True, num_workers=2, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return {"seconds": np.diff(ends).tolist(), "peak": peak}


def measure(trainer: str, folder: Path, epochs: int) -> dict[str, Any]:
    command = [sys.executable, __file__, "--train", trainer, str(folder), str(epochs)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        trainer, folder, epochs = arguments.train
        return print(json.dumps(train(trainer, folder, int(epochs))))
    few, many = arguments.pictures, 10 * arguments.pictures
    with tempfile.TemporaryDirectory() as scratch:
        write_pictures(root := Path(scratch), [few, many])
        rounds = [
            [measure(trainer, root / str(few), 4) for trainer in ("Keras", "tfspark")]
            for _ in range(arguments.rounds)
        ]
        larger = measure("tfspark", root / str(many), 1)
    seconds = [[statistics.median(run["seconds"]) for run in each] for each in rounds]
    theirs, ours = map(statistics.median, zip(*seconds, strict=True))
    ratios = [own / its for its, own in seconds]
    print(
        f"an epoch of {few:,} JPEGs: Keras {theirs:.2f} s, tfspark {ours:.2f} s, "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) times as long"
    )
    print(
        f"the driver's peak: {rounds[0][1]['peak']:.0f} MB for {few:,} pictures, and "
        f"{larger['peak']:.0f} MB for {many:,}"
    )


if __name__ == "__main__":
    main()
