"""Scoring's one copy of the weights on an executor, and its choice of a batch size."""

import gc
import os
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import psutil
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import fresh_environment
from tfspark.compiler.extraction import extract, open_session
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.scoring_rows import choose_rows
from tfspark.frontends.keras.frontend import KerasFrontend
from tfspark.graph.variable_store import SessionStore
from tfspark.spark.scoring.shared_weights import map_arrays

SECOND_TASK = """
import numpy as np
from tfspark.spark.scoring.shared_weights import map_arrays
specs = {"flag": ((), np.dtype(bool)), "table": ((3, 2), np.dtype("int64"))}
arrays = map_arrays("model", specs, None)
print(arrays["flag"], arrays["table"].sum())
arrays["table"][:] = 0
"""


@pytest.fixture(autouse=True)
def executor(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))


def mapped(token, arrays):
    specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    return map_arrays(token, specs, lambda: ((n, 0, a.reshape(-1)) for n, a in arrays.items()))


def test_a_second_process_maps_the_first_ones_copy_which_goes_with_its_last_user():
    before = len(os.listdir("/proc/self/fd"))
    arrays = mapped("model", {"flag": np.array(True), "table": np.arange(6).reshape(3, 2)})
    command = [sys.executable, "-c", SECOND_TASK]
    assert subprocess.check_output(command, env=fresh_environment(), text=True) == "True 15\n"
    assert arrays["table"].sum() == 15
    del arrays
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before
    assert mapped("model", {"other": np.ones(2)})["other"].tolist() == [1, 1]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_session_gathers_from_the_shared_copy(in_a_loop):
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int32, [None])
        table = tf.Variable(tf.random.uniform([1 << 20, 16]), use_resource=True)
        rows = tf.map_fn(table.sparse_read, ids, tf.float32) if in_a_loop else tf.gather(table, ids)
        session.run(table.initializer)
        store = SessionStore(session)
        net = extract(ModelSpec(inputs={0: ids}, outputs=[rows], open_store=lambda: store))
    (weights,) = net.weights.values()
    before = psutil.Process().memory_full_info().uss
    with open_session(replace(net, weights=mapped("big", net.weights))) as session:
        np.testing.assert_equal(session.run(rows.name, {ids.name: [7, 5]}), weights[[7, 5]])
        assert psutil.Process().memory_full_info().uss - before < weights.nbytes / 2


@pytest.mark.parametrize(
    ("shape", "units", "rows"),
    [
        ((4,), 2, 8192),
        ((4,), 1000, 1024),
        ((4,), 100_000, 32),
        ((4096, 1), 4096, 4),
        ((None, 4), 2, 128),
    ],
)
def test_the_batch_follows_the_widest_tensor(shape, units, rows):
    layers = [keras.Input(shape), keras.layers.Dense(units), keras.layers.Dense(1)]
    frontend = KerasFrontend(keras.Sequential(layers), None)
    assert choose_rows(frontend.prediction(frontend.input_schema()), 128) == rows


def test_a_batch_size_that_the_graph_has_built_in_stays():
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None, 2])
        for output in (tf.reshape(x, [20, 2]), x + tf.ones([20, 2])[: tf.shape(x)[0]]):
            model = ModelSpec(inputs={0: x}, outputs=[output], open_store=None)
            assert choose_rows(model, 20) == 20
