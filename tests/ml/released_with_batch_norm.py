"""The stages behind ``released-45f1fbc``, which that commit of tfspark 0.1.0 saved, with Keras 3.8.

Its files must never change. ``python released_with_batch_norm.py FOLDER`` writes the same with the
installed tfspark.
"""

import sys

import keras
import numpy as np
from pyspark.sql import SparkSession

from tfspark import KerasEstimator, init_nncontext

VOCABULARY = ["red", "grün", "blue"]
_RANDOM = np.random.default_rng(0)
WORDS = _RANDOM.choice([*VOCABULARY, "other"], (32, 2)).astype(object)
LABELS, WEIGHTS = (WORDS == "red").any(1).astype(np.float32), np.float32(_RANDOM.random(32))
HELD = np.arange(32) >= 24
PARAMS = {
    "featuresCol": "words",
    "labelCol": "is_red",
    "weightCol": "weight",
    "validationIndicatorCol": "held",
    "predictionCol": "class",
    "rawPredictionCol": "",
    "predictionBatchSize": 5,
    "epochs": 2,
    "batchSize": 8,
    "learningRate": 0.3,
    "numWorkers": 1,
    "shuffle": False,
    "seed": 7,
    "progress": False,
    "task": "classification",
}


def frame():
    rows = zip(WORDS.tolist(), LABELS.tolist(), WEIGHTS.tolist(), HELD.tolist(), strict=True)
    columns = "words array<string>, is_red float, weight float, held boolean"
    return SparkSession.builder.getOrCreate().createDataFrame(list(rows), columns).coalesce(1)


def keras_model():
    layers = [
        keras.layers.StringLookup(vocabulary=VOCABULARY),
        keras.layers.Embedding(4, 3),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential([keras.Input((None,), dtype="string"), *layers])
    random = np.random.default_rng(1)
    model.set_weights([random.uniform(0.1, 1, weight.shape) for weight in model.weights])
    model.compile(keras.optimizers.SGD(0.01), "binary_crossentropy")
    return model


def write(folder):
    init_nncontext({"spark.master": "local[2]"})
    estimator = KerasEstimator(keras_model(), **PARAMS)
    estimator.save(f"{folder}/estimator")
    estimator.fit(frame()).save(f"{folder}/fitted")


if __name__ == "__main__":
    write(sys.argv[1])
