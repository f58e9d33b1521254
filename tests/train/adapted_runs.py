"""A Keras model with each kind of adapted layer, and the run behind ``released-45f1fbc``.

Commit 45f1fbc wrote that folder, and its files must never change.
``python adapted_runs.py FOLDER`` writes the same with the installed tfspark.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

from tfspark import MaxIteration, SeveralIteration, TFDataset, TFOptimizer

BATCH, SAVED_STEP = 16, 4


def day(number):
    """Each day has the same tokens in other shares, and other numbers."""
    random = np.random.default_rng(number)
    ads = random.permutation(np.repeat(random.permutation(6), [2, 4, 6, 8, 9, 11]))
    features = {
        "ad": np.array([f"é{ad}" for ad in ads], object),
        "price": random.normal(number, number, (40, 1)).astype(np.float32),
        "title": np.array([f"w{ad} w{ad // 2} all" for ad in ads], object),
        "zip": ads * 100,
    }
    return features, (ads % 2).astype(np.float32)[:, None]


def tensors(features):
    return {name: tf.constant(values) for name, values in features.items()}


def click_model(features, package=keras):
    """Adapted by Keras itself, unless ``features`` is None."""
    package.utils.set_random_seed(1)
    layers = package.layers
    adapted = [
        ("ad", layers.StringLookup(max_tokens=9, mask_token="")),
        ("zip", layers.IntegerLookup(max_tokens=8, num_oov_indices=2)),
        ("price", layers.Discretization(num_bins=4)),
        ("price", layers.Normalization()),
        ("title", layers.TextVectorization(8, output_mode="tf_idf", pad_to_max_tokens=True)),
    ]
    for name, layer in adapted if features else ():
        layer.adapt(tf.constant(features[name]))
    kinds = {"ad": "string", "price": "float32", "title": "string", "zip": "int64"}
    inputs = {name: package.Input((1,), dtype=kind, name=name) for name, kind in kinds.items()}
    parts = [layer(inputs[name]) for name, layer in adapted]
    parts[:3] = [layers.Embedding(9, 2)(ids) for ids in parts[:3]]
    parts = [layers.Flatten()(part) for part in parts]
    model = package.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))
    model.compile(package.optimizers.Adam(0.05), "mse")
    return model


def optimizer_for(model, records, **options):
    dataset = TFDataset.from_ndarrays(records, BATCH, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, progress=False, num_workers=2, **options)


def train(folder, package=keras):
    model = click_model(day(1)[0], package)
    optimizer = optimizer_for(model, day(1), model_dir=folder)
    optimizer.optimize(MaxIteration(SAVED_STEP), SeveralIteration(SAVED_STEP))
    return model


if __name__ == "__main__":
    train(sys.argv[1])
