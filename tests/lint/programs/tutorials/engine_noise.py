"""After keras.io's "Timeseries classification from scratch"."""

import keras
import numpy as np


def read(name):
    data = np.loadtxt(name, delimiter="\t")
    return data[:, 1:], data[:, 0].astype(int)


x_train, y_train = read("https://data.invalid/FordA_TRAIN.tsv")
x_test, y_test = read("https://data.invalid/FordA_TEST.tsv")
x_train = x_train.reshape((x_train.shape[0], x_train.shape[1], 1))
classes = len(np.unique(y_train))
order = np.random.permutation(len(x_train))
x_train, y_train = x_train[order], y_train[order]
y_train[y_train == -1] = 0


def make_model(input_shape):
    x = inputs = keras.layers.Input(input_shape)
    for _ in range(3):
        x = keras.layers.Conv1D(filters=64, kernel_size=3, padding="same")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
    x = keras.layers.GlobalAveragePooling1D()(x)
    return keras.models.Model(inputs, keras.layers.Dense(classes, activation="softmax")(x))


model = make_model(x_train.shape[1:])
keras.utils.plot_model(model, show_shapes=True)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["sparse_categorical_accuracy"])
model.fit(
    x_train,
    y_train,
    epochs=500,
    callbacks=[keras.callbacks.ModelCheckpoint("best.keras")],
    validation_split=0.2,
)
loss, accuracy = keras.models.load_model("best.keras").evaluate(x_test, y_test)
