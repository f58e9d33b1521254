"""PySpark's daemon with TensorFlow loaded, for the Spark that most tests share.

Spark ends a Python worker after a minute of idleness, and its successor would spend seconds on
imports. The tests that start a Spark of their own use the stock daemon.
"""

import gc
import importlib

from pyspark import daemon

from tfspark.graph.preload import import_tensorflow

if __name__ == "__main__":
    import_tensorflow()
    for name in ("pandas", "pyarrow.compute", "pyspark.worker", "pyspark.ml.linalg"):
        importlib.import_module(name)
    gc.freeze()  # a worker collects garbage after each task
    daemon.manager()
