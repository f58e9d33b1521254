"""Trains one model twice: through tfspark, and in one plain TensorFlow session."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark import SGD, MaxEpoch, TFDataset, TFOptimizer

ROOT = Path(__file__).parent.parent
RATE = 0.1


def classification(records, seed=0):
    random = np.random.default_rng(seed)
    features = random.normal(size=(records, 4)).astype(np.float32)
    labels = (features @ random.normal(size=(4, 3))).argmax(axis=1).astype(np.int32)
    return features, labels


def weight(name, *shape, dtype=np.float32, **options):
    """A variable that starts the same in every graph."""
    start = np.random.default_rng(list(name.encode())).normal(size=shape) / 2
    return tf.get_variable(name, initializer=start.astype(dtype), **options)


def logits_of(features, **options):
    hidden = tf.tanh(features @ weight("body/w", 4, 5, **options) + weight("body/b", 5, **options))
    return hidden @ weight("head/w", 5, 3, **options)


def cross_entropy(labels, logits):
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(each)


def classifier(features, labels):
    return cross_entropy(labels, logits_of(features))


def to_rdd(sc, arrays, partitions=2):
    """``partitions`` is their number, or a list of their sizes."""
    records = list(zip(*arrays, strict=True))
    if isinstance(partitions, int):
        return sc.parallelize(records, partitions)
    ends = np.cumsum(partitions)
    parts = [records[end - size : end] for size, end in zip(partitions, ends, strict=True)]
    return sc.parallelize(range(len(parts)), len(parts)).flatMap(lambda index: parts[index])


def dataset_of(sc, arrays, batch_size, partitions=2, validation=None, shuffle=False, **options):
    return TFDataset.from_rdd(
        to_rdd(sc, arrays, partitions),
        names=[f"input{number}" for number in range(len(arrays))],
        shapes=[array.shape[1:] for array in arrays],
        types=[array.dtype for array in arrays],
        batch_size=batch_size,
        val_rdd=None if validation is None else to_rdd(sc, validation),
        shuffle=shuffle,
        **options,
    )


def in_memory(arrays, batch_size, validation=None, shuffle=False, **options):
    """As ``dataset_of``, for a test that needs no Spark."""
    return TFDataset.from_ndarrays(
        list(arrays),
        batch_size,
        val_tensors=validation and list(validation),
        shuffle=shuffle,
        **options,
    )


def optimizer_of(model, dataset, method=None, **options):
    """A TFOptimizer on a graph of its own."""
    with tf.Graph().as_default():
        return TFOptimizer(model(*dataset.tensors), method or SGD(RATE), progress=False, **options)


def values(session):
    variables = session.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    return session.run({variable.op.name: variable for variable in variables})


def on_spark(model, dataset, workers, epochs=2, method=None, **options):
    optimizer = optimizer_of(model, dataset, method, num_workers=workers, **options)
    optimizer.optimize(MaxEpoch(epochs))
    return values(optimizer.sess)


def in_order(records, batch_size, epochs=2):
    return np.split(np.arange(records), range(batch_size, records, batch_size)) * epochs


def in_one_process(model, arrays, batches, minimize=None):
    """The weights after one step on each of ``batches``, by TensorFlow's own optimizer."""
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = [tf.placeholder(array.dtype, [None, *array.shape[1:]]) for array in arrays]
        loss = model(*inputs)
        names = [variable.op.name for variable in tf.global_variables()]
        step = (minimize or tf.train.GradientDescentOptimizer(RATE).minimize)(loss)
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        for rows in batches:
            feed = {tensor: array[rows] for tensor, array in zip(inputs, arrays, strict=True)}
            session.run([step, tf.get_collection(tf.GraphKeys.UPDATE_OPS)], feed)
        return {name: value for name, value in values(session).items() if name in names}


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)


def assert_short(error, lines=3):
    text = str(error.value)
    assert len(text.splitlines()) <= lines, text
    assert len(text) < 700, text
    assert "org.apache" not in text
    assert "Traceback" not in text


def python_command(script, folder):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(script))
    return [sys.executable, str(path)]


def fresh_environment(**extra):
    """For a program that starts a Spark of its own, and can import these helpers."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_")}
    return {**kept, "PYTHONPATH": str(ROOT), **extra}


def run(command, folder, timeout=280, check=True, **environment):
    result = subprocess.run(
        command,
        cwd=folder,
        env=fresh_environment(**environment),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr[-6000:]
    return result


def spark_submit(master):
    """The start of the command, with this environment's Spark and Python."""
    tools = Path(sys.executable).parent
    python = f"spark.pyspark.driver.python={sys.executable}"
    path = f"PATH={tools}{os.pathsep}{os.environ['PATH']}"
    return ["env", path, "spark-submit", "--master", master, "--conf", python]
