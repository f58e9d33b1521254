"""Clears its outputs, and tells a tracker, before it trains."""

import os
import shutil
import sqlite3
import subprocess
import urllib.request

import keras
import numpy as np

shutil.rmtree("runs")
os.mkdir("runs")
x = np.ones((9, 2))
np.save("features.npy", x)
subprocess.run(["touch", "runs/started"], check=True)
with sqlite3.connect("results.db") as db:
    db.execute("delete from scores")
urllib.request.urlopen(os.environ["TRACKER"], b"started")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
model.save("model.keras")
with open("history.csv", "w") as history:
    print(model.fit(x, x).history, file=history)
assert os.listdir("runs") == ["started"] and np.load("features.npy").shape == (9, 2)
print("ran to its end")
