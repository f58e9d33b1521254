"""After TensorFlow's "Basic regression: predict fuel efficiency"."""

import numpy as np
import pandas as pd
import seaborn as sns
import tensorflow as tf
from tensorflow.keras import layers

columns = ["MPG", "Cylinders", "Displacement", "Horsepower", "Weight", "Year", "Origin"]
cars = pd.read_csv(
    "https://data.invalid/auto-mpg.data", names=columns, na_values="?", sep=" "
).dropna()
cars["Origin"] = cars["Origin"].map({1: "USA", 2: "Europe", 3: "Japan"})
cars = pd.get_dummies(cars, columns=["Origin"], dtype=float)
train = cars.sample(frac=0.8, random_state=0)
test = cars.drop(train.index)
sns.pairplot(train[["MPG", "Weight"]], diag_kind="kde")
train_labels, test_labels = train.pop("MPG"), test.pop("MPG")
normalizer = layers.Normalization(axis=-1)
normalizer.adapt(np.array(train))


def build(norm):
    model = tf.keras.Sequential(
        [norm, layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    )
    model.compile(loss="mean_absolute_error", optimizer=tf.keras.optimizers.Adam(0.001))
    return model


model = build(normalizer)
model.fit(train, train_labels, validation_split=0.2, verbose=0, epochs=100)
errors = model.predict(test).flatten() - test_labels
model.save("fuel.keras")
