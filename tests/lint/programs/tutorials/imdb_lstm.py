"""After keras.io's "Bidirectional LSTM on IMDB"."""

import keras
from keras import layers

words, length = 20000, 200
inputs = keras.Input(shape=(None,), dtype="int32")
x = layers.Embedding(words, 128)(inputs)
x = layers.Bidirectional(layers.LSTM(64, return_sequences=True))(x)
x = layers.Bidirectional(layers.LSTM(64))(x)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
(x_train, y_train), (x_val, y_val) = keras.datasets.imdb.load_data(num_words=words)
x_train = keras.utils.pad_sequences(x_train, maxlen=length)
x_val = keras.utils.pad_sequences(x_val, maxlen=length)
model.compile(optimizer="adam", loss="binary_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, batch_size=32, epochs=2, validation_data=(x_val, y_val))
