"""``TFNet``, a trained graph or SavedModel for scoring."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.arguments import check_batch_size
from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import nest
from tfspark.data.binding import Named, bind, named
from tfspark.dataset import TFDataset
from tfspark.errors import filter_traceback
from tfspark.frontends import tensor_args
from tfspark.frontends.tensors import TensorFrontend, export_spec
from tfspark.graph.session import new_session
from tfspark.predict import on_driver, signatures
from tfspark.predict.columns import Columns
from tfspark.predict.export import recorded_input_order
from tfspark.predict.predictor import TFPredictor
from tfspark.spark.core import RDD
from tfspark.spark.scoring.records import DEFAULT_ROWS
from tfspark.storage import locate


class TFNet:
    """A trained model, for scoring. Make one with ``from_saved_model`` or ``from_session``.

    Args:
        session: The session that holds the weights. It is used as it is, not copied.
        inputs: The placeholders to feed.
        outputs: The tensors to compute.

    Example:
        >>> import numpy as np, tensorflow.compat.v1 as tf
        >>> from tfspark import TFNet
        >>> with tf.Graph().as_default(), tf.Session() as sess:
        ...     x = tf.placeholder(tf.float32, [None])
        ...     net = TFNet.from_session(sess, x, 2 * x)
        >>> net.forward(np.array([1.0, 2.0])).tolist()
        [2.0, 4.0]
    """

    def __init__(self, session: tf.Session, inputs: Any, outputs: Any) -> None:
        self._start(session, inputs, outputs)

    def _start(
        self, session: tf.Session, inputs: Any, outputs: Any, is_ordered: bool = True
    ) -> Self:
        frontend = TensorFrontend(session, outputs, inputs, None, is_ordered)
        self._frontend, self._is_ordered = frontend, is_ordered
        self._predictor = TFPredictor.__new__(TFPredictor)._start(frontend, None, frontend.dataset)
        return self

    @classmethod
    @filter_traceback
    def from_session(
        cls,
        sess: tf.Session,
        inputs: Any,
        outputs: Any,
        generate_backward: bool = False,
        allow_non_differentiable_input: bool = True,
        tf_session_config: tf.ConfigProto | None = None,
    ) -> TFNet:
        """Copy the graph from ``inputs`` to ``outputs``, with the weights as they are now.

        Args:
            sess: The session that holds the weights.
            inputs: A placeholder, or a list or dict of them.
            outputs: A tensor, or nested lists and dicts of tensors.
            generate_backward: From TFPark. It must be False.
            allow_non_differentiable_input: From TFPark. It has no effect.
            tf_session_config: The config of the copy's session on the driver.

        Returns:
            A net that no longer needs ``sess``.
        """
        if generate_backward:
            raise ValueError("a TFNet only scores; train the graph itself, with TFOptimizer")
        model = export_spec(sess, inputs, tensor_args.tensors("outputs", outputs, sess.graph))
        net = extraction.extract(model, keeps_positions=True)
        session = extraction.open_session(net, tf_session_config)
        tensor, names = session.graph.get_tensor_by_name, model.input_names
        own = {names[number]: tensor(info.name) for number, info in net.inputs.items()}
        fetches = nest(net.structure, [tensor(info.name) for info in net.outputs])
        own_inputs = own if isinstance(inputs, dict) else list(own.values())
        return cls.__new__(cls)._start(session, own_inputs, fetches)

    @classmethod
    @filter_traceback
    def from_saved_model(
        cls,
        model_path: str | os.PathLike[str],
        tag: str | None = None,
        signature: str | None = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        tf_session_config: tf.ConfigProto | None = None,
        init_op: str | None = None,
    ) -> TFNet:
        """Load a SavedModel of TensorFlow 1 or 2. Only the driver reads the folder.

        A signature's inputs have no order unless tfspark exported it, so name the records' columns
        as the inputs are named. A sparse or a ragged input takes one column of vectors or arrays.

        Args:
            model_path: The SavedModel's folder, or its URL.
            tag: Its tags, separated by commas; by default ``"serve"``.
            signature: The signature's key; by default ``"serving_default"``.
            inputs: Names of tensors or of the signature's inputs; by default all of the latter.
            outputs: The same for the outputs. By default several outputs come as a dict.
            tf_session_config: The config of the session on the driver.
            init_op: The name of an op to run after loading.

        Returns:
            The loaded net.
        """
        folder = locate(model_path)
        inputs, outputs = ([own] if isinstance(own, str) else own for own in (inputs, outputs))
        if not any((folder / name).exists() for name in signatures.FILES):
            raise FileNotFoundError(
                f"{folder} holds no saved_model.pb; for a .keras file, load it with Keras and use "
                "TFPredictor.from_keras"
            )
        session = new_session(tf.Graph(), tf_session_config)
        key = signature or tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
        with contextlib.ExitStack() as stack:
            local, tags = stack.enter_context(folder.reading()), (tag or "serve").split(",")
            meta_graph, declared = signatures.load_signature(session, local, tags, key, inputs)
            weakref.finalize(session, stack.pop_all().close)  # the graph may read its assets later
        known, graph = meta_graph.signature_def, session.graph
        if init_op is not None:
            session.run(init_op)
        if key not in known and (signature or not (inputs and outputs)):
            listed = sorted(name for name in known if not name.startswith("__"))
            raise ValueError(f"{folder} has no signature {key!r}; it has {listed}")
        order = recorded_input_order(meta_graph)
        is_recorded = sorted(order) == list(declared)
        fed = _chosen(graph, declared, order if is_recorded and inputs is None else inputs)
        infos = dict(sorted(known[key].outputs.items())) if key in known else {}
        made = {name: signatures.output_tensor(graph, info) for name, info in infos.items()}
        fetched: Any = _chosen(graph, made, outputs)
        if outputs is not None or len(fetched) == 1:
            fetched = list(fetched.values())
        # Inputs that the user lists take records by position, as well as by name.
        listed_fed = fed if inputs is None else [{name: fed[name]} for name in fed]
        return cls.__new__(cls)._start(session, listed_fed, fetched, is_recorded or bool(inputs))

    def predict(
        self,
        x: Any,
        batch_per_thread: int | None = None,
        distributed: bool = True,
        mini_batch: bool = False,
        *,
        feature_cols: Columns | None = None,
        output_col: str = "prediction",
    ) -> RDD | DataFrame | Any:
        """Predict for each record.

        Args:
            x: A ``TFDataset``, an RDD, a DataFrame or arrays.
            batch_per_thread: The number of records in one run of the model.
            distributed: False scores arrays on the driver, without Spark.
            mini_batch: From TFPark. It must be False.
            feature_cols: The DataFrame's columns, as in ``TFPredictor.predict``.
            output_col: The name of the column that is added to a DataFrame.

        Returns:
            A DataFrame or an RDD, as from ``TFPredictor.predict``, or arrays from the driver.
        """
        if mini_batch:
            raise ValueError("mini_batch is not supported; each record gets its own prediction")
        if distributed or isinstance(x, TFDataset | RDD | DataFrame):
            return self._predictor.predict(
                x, feature_cols, batch_per_thread=batch_per_thread, output_col=output_col
            )
        rows = check_batch_size("batch_per_thread", batch_per_thread or DEFAULT_ROWS)
        return on_driver.predict(self._frontend, input_arrays(self, x), rows)

    def forward(self, x: Any) -> Any:
        """Run the model on one batch, on the driver.

        Args:
            x: An array, a list with one for each input, or a dict of them by input name.

        Returns:
            Arrays, nested as the outputs are.
        """
        return on_driver.forward(self._frontend, input_arrays(self, x))

    def evaluate(
        self, dataset: Any, batch_size: int | None = None, val_methods: Any = None
    ) -> dict[str, float]:
        """Compute metrics over all records.

        Args:
            dataset: Records whose labels follow the model's inputs.
            batch_size: The number of records in one run of the model.
            val_methods: One or more validation methods, such as ``Top1Accuracy()``.

        Returns:
            Each metric's value by name.
        """
        return self._predictor.evaluate(dataset, val_methods, batch_per_thread=batch_size)


def input_names_of(net: TFNet) -> list[str]:
    return list(net._frontend.inputs.by_name)


def input_arrays(net: TFNet, x: Any) -> list[Any]:
    """Bind the argument of ``forward`` to the net's inputs, and return an array for each."""
    names = input_names_of(net)
    if isinstance(x, dict) and x.keys() >= set(names):
        return [x[name] for name in names]
    arrays = list(x) if isinstance(x, list | tuple) else [x]
    if len(arrays) != len(names) or isinstance(x, dict):
        raise ValueError(f"the model takes one array for each of {names}")
    columns = [Named(f"array {number}") for number in range(len(arrays))]
    pairs = bind(columns, list(map(named, names)), is_ordered=net._is_ordered)
    return [arrays[number] for number in pairs.values()]


def _chosen(
    graph: tf.Graph, entries: Mapping[str, tf.Tensor], names: Sequence[str] | None
) -> dict[str, tf.Tensor]:
    """The named entries of a signature, or tensors of the graph; by default all the entries."""
    found = {}
    for name in entries if names is None else names:
        try:
            own = entries[name] if name in entries else graph.as_graph_element(name)
        except (KeyError, ValueError):
            raise ValueError(
                f"the model has no tensor {name!r}; its signature has {sorted(entries)}"
            ) from None
        tensor = own.outputs[0] if isinstance(own, tf.Operation) else own
        found[name if name in entries or tensor.value_index else tensor.op.name] = tensor
    return found
