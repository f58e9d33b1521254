"""The runs behind ``released-45f1fbc-idle``, of a Keras model with a weight that gets no gradient.

Commit 45f1fbc wrote that folder, and its files must never change.
``python idle_weight_runs.py FOLDER`` writes the same with the installed tfspark.
"""

import sys

import keras
import numpy as np

from tfspark import TFDataset, TFOptimizer

KINDS = ("fresh", "built", "averaged")
X = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
Y = X[:, ::-1].copy()


class Model(keras.Model):
    def __init__(self, kind):
        super().__init__()
        # 45f1fbc averaged the wrong weights unless the unused layer came last.
        for name in (
            ("first", "last", "unused") if kind == "averaged" else ("first", "unused", "last")
        ):
            setattr(self, name, keras.layers.Dense(2, name=name))
            getattr(self, name).build((None, 2))

    def call(self, x):
        return self.last(keras.ops.tanh(self.first(x)))


def model_of(kind):
    keras.utils.set_random_seed(1)
    model = Model(kind)
    model(X)
    model.compile(keras.optimizers.Adam(0.05, use_ema=kind == "averaged", ema_momentum=0.5), "mse")
    if kind == "built":  # as after fit, or after loading
        model.optimizer.build(model.trainable_weights)
    return model


def optimizer_for(model, **options):
    dataset = TFDataset.from_ndarrays((X, Y), 16, shuffle=False)
    return TFOptimizer.from_keras(model, dataset, num_workers=1, progress=False, **options)


if __name__ == "__main__":
    for kind in KINDS:
        optimizer_for(model_of(kind), model_dir=f"{sys.argv[1]}/{kind}").optimize()
