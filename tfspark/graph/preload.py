"""Imports TensorFlow into a process that only runs graphs."""

import gc
import importlib
import os
import sys
from typing import Any

# TensorFlow loads Keras if it can, and Keras loads SciPy, pandas, matplotlib and scikit-learn.
# That is over a third of the import time, and no setting turns it off. A None in sys.modules makes
# these imports fail, which TensorFlow tolerates. Keras can still be imported afterwards.
_DEFERRED = ("keras.src.optimizers", "tf_keras.src.optimizers")
TENSORFLOW_DEFAULTS = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def import_tensorflow() -> None:
    """Standard error is silenced meanwhile: the first messages ignore ``TF_CPP_MIN_LOG_LEVEL``."""
    modules: dict[str, Any] = sys.modules
    if "tensorflow" in modules:
        return
    for name, value in TENSORFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    deferred = [name for name in _DEFERRED if name not in modules]
    modules.update(dict.fromkeys(deferred))
    error_stream, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    gc.disable()  # the import makes many objects and little garbage
    try:
        importlib.import_module("tensorflow.compat.v1")
    finally:
        gc.freeze()
        gc.enable()
        os.dup2(error_stream, 2)
        os.close(error_stream)
        os.close(nowhere)
        for name in deferred:
            del modules[name]
