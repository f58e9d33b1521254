"""``KerasEstimator`` and ``KerasTransformer``, the stages for Spark ML's pipelines."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow.compat.v1 as tf
from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from tfspark import waiting
from tfspark.arguments import check_batch_size, check_float
from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import BatchPlan, InferenceGraph, TensorInfo
from tfspark.data.binding import ModelInputs
from tfspark.data.schema import FieldSpec, Schema
from tfspark.dataset import TFDataset, distributed
from tfspark.errors import filter_traceback
from tfspark.frontends.captures import plain
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.converter import KerasConverter
from tfspark.graph.variable_store import VariableStore
from tfspark.ml import concurrent_fits, output_columns, persistence
from tfspark.ml.cache_tables import with_named_caches
from tfspark.ml.params import ScoringParams, TrainingParams, reset_uid
from tfspark.predict.columns import bind_columns, string_types
from tfspark.spark.backend import Backend
from tfspark.spark.scoring.batch_predictor import BatchPredictor
from tfspark.spark.scoring.model_broadcast import BroadcastModel
from tfspark.spark.scoring.records import Records
from tfspark.spark.scoring.udf import require_new_column
from tfspark.spark.sources.dataframe import require_frame, split_by_indicator
from tfspark.storage import locate
from tfspark.train.history import History
from tfspark.train.optimizer import TFOptimizer, run_of
from tfspark.train.state import Values
from tfspark.train.warm_start.loading import warm_start
from tfspark.triggers import MaxEpoch

_ARCHIVE, _GRAPH = "model.keras", persistence.GRAPH


class _UnsavedCallbacks(tuple[str, ...]):
    """The names of the callbacks that a loaded estimator had."""


class _Persistent(MLReadable, MLWritable):
    def write(self) -> persistence.Writer:
        """Prepare to save the stage.

        Returns:
            A Spark ML writer, with ``overwrite()`` and ``save(path)``.
        """
        return persistence.Writer(self)

    @classmethod
    def read(cls) -> persistence.Reader:
        """Prepare to load a stage of this class.

        Returns:
            A Spark ML reader, with ``load(path)``.
        """
        return persistence.Reader(cls)


class KerasEstimator(Estimator, TrainingParams, _Persistent):
    """A Spark ML estimator that trains a Keras model, and returns a ``KerasTransformer``.

    Every ``fit`` starts from the model's present weights, and leaves the model as it was.

    Args:
        model: A compiled Keras 3 or tf-keras model, or a function that returns one. Each ``fit``
            calls it with the param ``modelParams``, which a grid can therefore search.
        callbacks: Keras callbacks for each ``fit``. Only their names are saved, so a loaded
            stage refuses to fit until you set its attribute ``callbacks`` again.
        **params: Spark ML params, such as ``featuresCol``, ``labelCol``, ``epochs`` and
            ``batchSize``. ``explainParams()`` lists them all.

    Example:
        >>> import keras
        >>> from pyspark.sql import SparkSession
        >>> from tfspark import KerasEstimator, init_nncontext
        >>> rows = [([-1.0], 0.0), ([1.0], 1.0)]
        >>> frame = SparkSession(init_nncontext()).createDataFrame(rows, ["features", "label"])
        >>> layer = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input([1]), layer])
        >>> model.compile("sgd", "binary_crossentropy")
        >>> fitted = KerasEstimator(model, progress=False).fit(frame)
        >>> [row.prediction for row in fitted.transform(frame).collect()]
        [0.0, 1.0]
    """

    __module__ = "tfspark"  # which Spark writes into saved pipelines

    def __init__(self, model: Any, *, callbacks: Sequence[Any] = (), **params: Any) -> None:
        super().__init__()
        if not _is_builder(model):
            adapter_for(model)
        self.model, self.callbacks = model, callbacks or ()
        self._built_with: Mapping[str, Any] = {}  # the ``modelParams`` of a model that was loaded
        self.setParams(**params)

    @filter_traceback
    def _fit(self, frame: DataFrame) -> KerasTransformer:
        if (task := self.getOrDefault("task")) not in output_columns.TASKS:
            raise ValueError(f"task must be one of {', '.join(output_columns.TASKS)}, not {task!r}")
        if self.callbacks and isinstance(self.callbacks, _UnsavedCallbacks):
            raise ValueError(
                f"the estimator had the callbacks {', '.join(self.callbacks)}, which cannot be "
                "saved; set its attribute callbacks to them again, or to [] to fit without them"
            )
        require_frame("dataset", frame)
        labels = self._optional("labelsCols") or [self.getLabelCol()]
        labels = [*labels, *filter(None, [self._optional("weightCol")])]
        if not (indicator := self._optional("validationIndicatorCol")):
            return self._train(frame, None, labels)
        with split_by_indicator(frame, indicator, [*self._feature_columns(), *labels]) as sides:
            return self._train(*sides, labels)

    def _train(
        self, frame: DataFrame, validation: DataFrame | None, labels: Sequence[str]
    ) -> KerasTransformer:
        end, rate = MaxEpoch(self.getOrDefault("epochs")), self._optional("learningRate")
        task, weights = self.getOrDefault("task"), self._optional("weightCol") or None
        with waiting.shown(self.getOrDefault("progress")):
            dataset = TFDataset.from_dataframe(
                frame,
                self._feature_columns(),
                labels,
                check_batch_size("batchSize", self.getOrDefault("batchSize")),
                validation_df=validation,
                shuffle=self.getOrDefault("shuffle"),
                seed=self.getOrDefault("seed") % 2**63,
                pad_values=self._optional("padValues"),
                types=string_types(frame, self._feature_columns()),
            )
        workers = self._optional("numWorkers")
        with concurrent_fits.admitted(distributed(dataset).backend, workers) as fit:
            # Callbacks see the model, and a fit that has all the slots has no one to lend it to.
            lends = workers is not None and not self.callbacks
            fit.claim(*self._shared(model := self._model(), lends))
            optimizer = TFOptimizer.from_keras(
                model,
                dataset,
                model_dir=self._optional("modelDir"),
                sample_weight=weights and distributed(dataset).schema.specs[-1].name,
                num_workers=workers,
                progress=self.getOrDefault("progress"),
                sync_batch_norm=self.getOrDefault("syncBatchNorm"),
            )
            run = run_of(optimizer)
            assert run.keras is not None
            converter = run.keras.converter
            # Before training, so that a model that cannot be scored is refused at once.
            loss = getattr(model, "loss", None)
            outputs = output_columns.columns(task, loss, converter.prediction())
            before = converter.graph_builder.read(run.trainer.model.variables)
            lent = before if lends else {}
            run.trainer.while_training = partial(_lending, fit, converter.graph_builder, lent)
            try:
                if source := self._optional("warmStartFrom"):
                    allowed = self._optional("allowUnmatched") or ()
                    warm_start(run.trainer, source, allowed, may_adapt=False)
                if rate is not None:
                    model.optimizer.learning_rate = check_float("learningRate", rate, least=0)
                history = optimizer.optimize(end, callbacks=self.callbacks)
                fitted = _transformer(converter, outputs, distributed(dataset).schema, history)
            finally:
                converter.graph_builder.write(before)
                distributed(dataset).release()
        reset_uid(fitted, self.uid)  # so that this estimator's params address it, as in Spark
        return self._copyValues(fitted)

    def _shared(self, model: Any, lends: bool) -> tuple[set[Hashable], set[Hashable]]:
        """What a fit reads, and what it changes while its workers run, that another may use."""
        parts = [model, getattr(model, "optimizer", None) or model, *model.weights]
        reads: set[Hashable] = set(map(id, parts))
        writes: set[Hashable] = set() if lends else {*reads, *map(id, self.callbacks)}
        if folder := self._optional("modelDir"):
            writes.add(str(locate(folder)))
        return reads, writes

    def _content(self) -> tuple[dict[str, Any], persistence.Arrays]:
        is_loaded = isinstance(self.callbacks, _UnsavedCallbacks)
        names = [each if is_loaded else type(each).__name__ for each in self.callbacks]
        model, built_with = self._model(), self._optional("modelParams") or {}
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/{_ARCHIVE}")
            archive = np.fromfile(Path(folder, _ARCHIVE), np.uint8)
        fields = {"keras": adapter_for(model).package, "callbacks": names, "built_with": built_with}
        return fields, {_ARCHIVE: archive}

    def _model(self) -> Any:
        arguments = self._optional("modelParams") or {}
        if _is_builder(self.model):
            return self.model(**arguments)
        if arguments != self._built_with:
            raise ValueError(
                "modelParams needs a function that builds the model, and a function is not saved "
                "with the stage; set the estimator's attribute model to it"
            )
        return self.model

    @classmethod
    def _from_content(cls, fields: Mapping[str, Any], arrays: persistence.Arrays) -> Self:
        keras = importlib.import_module("tf_keras" if fields["keras"] == "tf_keras" else "keras")
        with tempfile.TemporaryDirectory() as folder:
            arrays[_ARCHIVE].tofile(Path(folder, _ARCHIVE))
            model = keras.models.load_model(f"{folder}/{_ARCHIVE}")
        made = cls(model, callbacks=_UnsavedCallbacks(fields.get("callbacks", ())))
        made._built_with = fields.get("built_with", {})
        return made


class KerasTransformer(Model, ScoringParams, _Persistent):
    """A Spark ML model that adds prediction columns to a DataFrame.

    Get one from ``KerasEstimator.fit`` or ``KerasTransformer.load``. It holds a graph and weights,
    so scoring needs none of your model's code.

    Args:
        net: The inference graph and its weights.
        specs: The shape and type of each feature column.
        weight_names: The graph's names for the Keras model's weights, in the model's order.
        history: The ``History`` of the fit, which is kept as ``history``.
    """

    __module__ = "tfspark"

    def __init__(
        self,
        net: InferenceGraph,
        specs: Sequence[FieldSpec],
        weight_names: Sequence[str],
        history: History,
    ) -> None:
        super().__init__()
        self._net, self._specs, self._weight_names = net, list(specs), list(weight_names)
        self.history = history
        self._broadcasts: dict[Backend, BroadcastModel] = {}  # copies share it
        self._plans: dict[int | None, BatchPlan] = {}  # by batch size

    def getWeights(self) -> list[np.ndarray]:
        """Copy the trained weights.

        Returns:
            A list of arrays, for the Keras model's ``set_weights``.
        """
        return [self._net.weights[name].copy() for name in self._weight_names]

    @filter_traceback
    def _transform(self, frame: DataFrame) -> DataFrame:
        net, schema, features = self._net, Schema(self._specs), self._feature_columns()
        if len(features) != len(self._specs):
            raise ValueError(f"the model was fitted on {len(self._specs)} columns, not {features}")
        wanted = {key: name for key in net.structure if (name := self.getOrDefault(key))}
        for name in wanted.values():
            require_new_column(frame, name)
        require_frame("dataset", frame, may_stream=True)
        columns = bind_columns(schema, ModelInputs.of(schema), features, None)
        records = Records(schema, schema).with_data(frame, columns)
        if (backend := records.backend) not in self._broadcasts:
            self._broadcasts.clear()
            self._broadcasts[backend] = BroadcastModel.create(backend, net)
        if (rows := self._optional("predictionBatchSize")) is not None:
            records = records.with_rows("predictionBatchSize", rows)
        if rows not in self._plans:
            self._plans[rows] = records.plan(extraction.as_model(net))
        predictor = BatchPredictor(self._broadcasts[backend], records.columns, self._plans[rows])
        scratch = f"tfspark_{uuid.uuid4().hex}"
        scored: Any = records.predictions(predictor, scratch)
        for key, name in wanted.items():
            column, part = F.col(scratch)[key], net.structure[key]
            is_vector = isinstance(part, int) and len(net.outputs[part].shape or ()) == 2
            scored = scored.withColumn(name, array_to_vector(column) if is_vector else column)
        return scored.drop(scratch)

    def _content(self) -> tuple[dict[str, Any], persistence.Arrays]:
        def tensor_info(own: TensorInfo) -> dict[str, Any]:
            return {"name": own.name, "dtype": own.dtype, "shape": own.shape}

        net = self._net
        fields = {  # these keys are the stored format
            "specs": [[spec.name, spec.shape, spec.dtype] for spec in self._specs],
            "struct_fields": {s.name: s.struct_fields for s in self._specs if s.struct_fields},
            "inputs": [[number, tensor_info(own)] for number, own in net.inputs.items()],
            "outputs": list(map(tensor_info, net.outputs)),
            "structure": net.structure,
            "variables": net.variables,
            "tables": net.tables,
            "weight_names": self._weight_names,
            "history": {"epochs": self.history.epochs, "timing": self.history.timing},
        }
        return fields, {_GRAPH: np.frombuffer(net.graph_def, np.uint8), **net.weights}

    @classmethod
    def _from_content(cls, fields: Mapping[str, Any], arrays: persistence.Arrays) -> Self:
        def tensor_info(own: Mapping[str, Any]) -> TensorInfo:
            return TensorInfo(own["name"], own["dtype"], own["shape"] and tuple(own["shape"]))

        net = InferenceGraph(
            arrays[_GRAPH].tobytes(),
            {number: tensor_info(own) for number, own in fields["inputs"]},
            tuple(map(tensor_info, fields["outputs"])),
            fields["structure"],
            tuple(fields["variables"]),
            tuple(fields["tables"]),
            {name: array for name, array in arrays.items() if name != _GRAPH},
        )
        structs = fields.get("struct_fields", {})
        specs = [
            FieldSpec(name, tuple(shape), dtype, struct_fields=tuple(structs.get(name, ())))
            for name, shape, dtype in fields["specs"]
        ]
        history = History(fields["history"]["epochs"], fields["history"]["timing"])
        return cls(with_named_caches(net), specs, fields["weight_names"], history)


@contextlib.contextmanager
def _lending(fit: concurrent_fits.Fit, store: VariableStore, before: Values) -> Iterator[None]:
    """Let other fits go on, with these variables as they were before this fit."""
    now = (pair for name in before for pair in store.read([name]).items())
    own = {name: value for name, value in now if not np.array_equal(value, before[name])}
    store.write(before)
    try:
        with fit.leaving_the_driver():
            yield
    finally:
        store.write(own)


def _is_builder(model: Any) -> bool:
    """A Keras model can be called too."""
    return callable(model) and not hasattr(model, "weights")


def _transformer(
    converter: KerasConverter, outputs: Any, schema: Schema, history: History
) -> KerasTransformer:
    adapter, model = converter.adapter, converter.features_spec(outputs)
    net = extraction.extract(model)
    weights, names = dict(net.weights), []
    variables: list[tf.Variable] = list(map(plain, adapter.model.weights))
    for place, variable in enumerate(variables):
        names.append(converter.graph_builder.name_of(variable) or f".unused/{place}")
        if names[-1] not in weights:
            (weights[names[-1]],) = adapter.evaluate([variable])
    features = model.input_names
    doubles = [features[n % len(features)] for n, t in net.inputs.items() if t.dtype == "float64"]
    specs = [spec for spec in schema.with_doubles(doubles).specs if spec.name in features]
    return KerasTransformer(replace(net, weights=weights), specs, names, history)
