"""Takes a lock, and puts the old model aside until the new one is saved."""

import os
from pathlib import Path

import keras
import numpy as np

Path("lock").touch(exist_ok=False)
os.replace("model.keras", "old.keras")
os.rename("runs", "old_runs")
try:
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((9, 2)), np.ones((9, 1)))
    model.save("model.keras")
finally:
    os.remove("lock")
assert keras.saving.load_model("model.keras").built and os.listdir("old_runs") == ["kept"]
print("ran to its end")
