"""Counts the bytes on each link of a ``Switch`` while a model trains. It runs in the driver."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from pyspark import SparkContext

from tests.harness import optimizer_of, values, weight
from tests.spark.faults import with_events
from tfspark import MaxEpoch

STEPS, BATCH, _COUNTED = 16, 80, 10


def model_of(weights):
    """A loss with so many float32 weights, all of which have a dense gradient."""

    def loss(features):
        outputs = features @ weight("w", 4, weights // 4)
        return tf.reduce_mean(tf.reduce_sum(tf.square(outputs), axis=1)) / 20

    return loss


def count(switch, dataset, weights, workers):
    """Trains for an epoch of ``STEPS``. Returns the counts, and the trained weights.

    ``step`` has what each host sent and received in a step, and ``launch`` in all of the launch.
    """
    # No exchange may be under way when the links are read.
    conf = SparkContext.getOrCreate()._conf.set("spark.tfspark.overlap", "false")
    optimizer = optimizer_of(model_of(weights), dataset, num_workers=workers, max_retries=0)
    with tempfile.TemporaryDirectory() as folder:
        notes = Path(folder, "notes")

        def note():
            with notes.open("a") as file:
                own = switch.addresses.index(os.environ["SPARK_LOCAL_IP"])
                print([own, switch.traffic()], file=file)

        before, last = switch.traffic(), STEPS - 2
        events = dict.fromkeys([last - _COUNTED, last], note)
        optimizer.optimize(with_events(MaxEpoch(1), events, folder))
        (first, start), (_, end) = map(json.loads, notes.read_text().splitlines())
    conf.set("spark.tfspark.overlap", "true")
    counts = {
        "weight_bytes": 4 * weights,
        "workers": workers,
        "first_host": first,
        "step": (np.subtract(end, start) / _COUNTED).tolist(),
        "launch": np.subtract(switch.traffic(), before).tolist(),
    }
    return counts, values(optimizer.sess)


def busiest(counts):
    """The most bytes that a worker's host sent or received in a step.

    Worker 0's snapshots follow the clock and not the steps, so they are left out.
    """
    step = np.array(counts["step"])
    step[counts["first_host"]] -= step[0, ::-1]
    return step[1:].max()
