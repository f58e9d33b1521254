"""After keras.io's "Imbalanced classification: credit card fraud detection"."""

import keras
import numpy as np

rows, flags = [], []
with open("/kaggle/input/creditcardfraud/creditcard.csv") as file:
    for number, line in enumerate(file):
        if number == 0:
            continue
        fields = line.strip().split(",")
        rows.append([float(v.replace('"', "")) for v in fields[:-1]])
        flags.append([int(fields[-1].replace('"', ""))])
features, targets = np.array(rows, dtype="float32"), np.array(flags, dtype="uint8")
held = int(len(features) * 0.2)
train_x, train_y, val_x, val_y = (
    features[:-held],
    targets[:-held],
    features[-held:],
    targets[-held:],
)
counts = np.bincount(train_y[:, 0])
mean = np.mean(train_x, axis=0)
train_x -= mean
val_x -= mean
model = keras.Sequential(
    [
        keras.Input(shape=train_x.shape[1:]),
        keras.layers.Dense(256, activation="relu"),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
metrics = [
    keras.metrics.FalseNegatives(name="fn"),
    keras.metrics.Precision(),
    keras.metrics.Recall(),
]
model.compile(optimizer=keras.optimizers.Adam(1e-2), loss="binary_crossentropy", metrics=metrics)
model.fit(
    train_x,
    train_y,
    batch_size=2048,
    epochs=30,
    callbacks=[keras.callbacks.ModelCheckpoint("fraud_{epoch}.keras")],
    validation_data=(val_x, val_y),
    class_weight={0: 1.0 / counts[0], 1: 1.0 / counts[1]},
)
