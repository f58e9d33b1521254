"""Moves a data set, and has nothing to do with TensorFlow."""

import os

os.rename("runs/kept", "moved")
print("ran to its end")
