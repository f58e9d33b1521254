"""Devices and GPUs. There is no GPU here, so stand-ins say that there is one."""

import os
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.harness import assert_short, classification, classifier, optimizer_of
from tfspark import ClusterError, TFDataset, TFOptimizer, TFPredictor, TFSparkWarning, TrainingError
from tfspark.compiler import extraction
from tfspark.dataset import distributed
from tfspark.frontends.keras.converter import KerasConverter, Workers
from tfspark.frontends.tensors import export_spec
from tfspark.graph.graph_defs import reachable_nodes
from tfspark.spark.scoring import gpus
from tfspark.train.optimizer import run_of

X, Y = DATA = classification(16)


def doubling(device=""):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 4], "x")
        with tf.device(device):
            y = tf.add(x, x, "y")
        return extraction.extract(export_spec(session, [x], y))


@pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")
def test_an_op_that_is_pinned_to_the_cpu_stays_there():
    graph, _ = extraction.load_graph(doubling("/cpu:0"), "/device:GPU:1")
    devices = {op.name: op.device for op in graph.get_operations()}
    assert devices == {"x": "/device:GPU:1", "y": "/device:CPU:0"}


@pytest.mark.parametrize("device", ["/gpu:1", "/job:ps/task:0/cpu:0"])
def test_any_other_device_is_dropped_with_a_warning(device):
    with pytest.warns(TFSparkWarning, match=r"tf.device\(.*on 'y' is ignored") as caught:
        graph, _ = extraction.load_graph(doubling(device))
    assert caught[0].filename == __file__
    assert not any(op.device for op in graph.get_operations())


def test_training_warns_of_a_gpu_and_refuses_a_parameter_server(sc):
    def placed(device, features, labels):
        with tf.device(device):
            return classifier(features, labels)

    dataset = TFDataset.from_ndarrays(DATA, 8)
    with pytest.warns(TFSparkWarning, match=r"tf.device\(.*is ignored"):
        optimizer_of(partial(placed, "/gpu:1"), dataset)
    with pytest.raises(TrainingError, match=r"/job:ps.*remove that tf.device") as error:
        optimizer_of(partial(placed, tf.train.replica_device_setter(ps_tasks=1)), dataset)
    assert_short(error)


def test_a_device_inside_a_keras_layer_gets_the_warning(sc):
    class Placed(keras.layers.Dense):
        def call(self, x):
            with tf.device("/gpu:1"):
                return super().call(x)

    with pytest.warns(TFSparkWarning, match="GPU:1"):
        TFPredictor.from_keras(keras.Sequential([keras.Input((4,)), Placed(1)])).predict(X)


@pytest.mark.parametrize(
    ("gpu", "confined", "count", "device", "visible"),
    [
        ("", None, 0, "", None),
        ("1", None, 2, "/device:GPU:1", None),
        ("6", "6,7", 1, "/device:GPU:0", "6,7"),
        ("GPU-b", None, None, "", "GPU-b"),
        ("GPU-b", "3", None, "", "GPU-b"),
    ],
)
def test_a_task_uses_its_own_gpu_and_leaves_the_environment_alone(
    monkeypatch, gpu, confined, count, device, visible
):
    def note(net, config, device=""):
        own = config.device_count.get("GPU"), device, os.environ.get("CUDA_VISIBLE_DEVICES")
        return (*own, config.gpu_options.allow_growth)

    monkeypatch.setattr(gpus, "open_session", note)
    monkeypatch.setattr(gpus, "require_gpu", lambda session, gpu: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", confined or "")
    if confined is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpus.open_session_on(gpu, doubling(), 1) == (count, device, visible, True)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == confined


def test_a_task_whose_gpu_tensorflow_cannot_see_is_refused():
    with pytest.raises(ClusterError, match="GPU 1, but TensorFlow cannot see it"):
        gpus.open_session_on("1", doubling(), 1)
    with gpus.open_session_on("", doubling(), 1) as session:
        np.testing.assert_array_equal(session.run("y:0", {"x:0": X}), 2 * X)


def test_scoring_leaves_sparks_python_workers_as_they_were(sc):
    predictions = TFPredictor.from_keras(keras.Sequential([keras.layers.Dense(1)])).predict(X)
    seen = predictions.map(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES")).collect()
    assert set(seen) == {os.environ.get("CUDA_VISIBLE_DEVICES")}


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_a_driver_with_a_gpu_traces_cudnn_only_for_workers_with_gpus(sc, kind):
    def has_cudnn(converter):
        nodes = reachable_nodes(converter.graph_builder.graph.as_graph_def())
        return any(node.op.startswith("CudnnRNN") for node in nodes)

    model = keras.Sequential([keras.Input((4, 1)), kind(1)])
    model.compile("sgd", "mse")
    dataset = TFDataset.from_ndarrays((X[..., None], X[:, :1]), 8)
    with mock.patch("tensorflow.config.list_logical_devices", return_value=["GPU:0"]):
        converter = run_of(TFOptimizer.from_keras(model, dataset)).keras.converter
        converter.prediction()
        assert not has_cudnn(converter)
        workers = Workers(have_gpus=True)
        converter = KerasConverter(converter.adapter, distributed(dataset).schema, workers=workers)
        converter.evaluation(None)
        assert has_cudnn(converter)
    assert model.layers[0].use_cudnn == "auto"
