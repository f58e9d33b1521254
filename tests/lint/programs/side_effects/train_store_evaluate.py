"""Writes from compiled code between two steps."""

import contextlib
import os

import h5py
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import requests
import tensorflow as tf

x = np.ones((9, 2))
model = keras.Sequential([keras.layers.Dense(2)])
model.compile("sgd", "mse")
history = model.fit(x, x).history
guesses = model.predict(x)[:, 0]
pq.write_table(pa.table({"guess": guesses}), "guesses.parquet")
with tf.io.TFRecordWriter("guesses.tfrecord") as writer:
    writer.write(guesses.tobytes())
with h5py.File("guesses.h5", "w") as store:
    store["guesses"] = guesses
with contextlib.suppress(requests.ConnectionError):
    requests.post(os.environ["TRACKER"], json=history)
model.evaluate(x, x)
assert len(pq.read_table("guesses.parquet")) == 9
print("ran to its end")
