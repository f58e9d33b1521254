"""Stores its loss after its only step."""

import sqlite3
import subprocess

import keras
import numpy as np

model = keras.Sequential([keras.layers.Dense(2)])
model.compile("sgd", "mse")
(loss,) = model.fit(np.ones((9, 2)), np.ones((9, 2))).history["loss"]
with sqlite3.connect("results.db") as db:
    db.execute("update scores set loss = ?", [loss])
subprocess.run(["touch", "reported"], check=True)
assert db.execute("select loss from scores").fetchall() == [(0,)]
print("ran to its end")
