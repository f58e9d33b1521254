"""The front end for output tensors in a session's graph: prediction, evaluation and export."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.data.binding import ModelInputs, bind, named, named_leaves
from tfspark.data.schema import Schema
from tfspark.frontends import tensor_args, validation
from tfspark.frontends.graph_inputs import GraphInputs, datasets_under
from tfspark.graph.variable_store import SessionStore

# By tensor name. A graph collection would not do, since the graph may be finalized.
_EVAL_FEEDS: WeakKeyDictionary[tf.Graph, dict[str, np.ndarray]] = WeakKeyDictionary()


def add_eval_feeds(graph: tf.Graph, feeds: Mapping[tf.Tensor, np.ndarray]) -> None:
    """Record the values that put ``graph`` into inference mode, for later scoring and export."""
    _EVAL_FEEDS.setdefault(graph, {}).update({t.name: value for t, value in feeds.items()})


def _eval_feeds(graph: tf.Graph) -> dict[tf.Tensor, np.ndarray]:
    return {graph.get_tensor_by_name(name): v for name, v in _EVAL_FEEDS.get(graph, {}).items()}


def export_spec(session: tf.Session, inputs: Any, outputs: Any) -> ModelSpec:
    """The graph from ``inputs``, numbered in their order, to ``outputs``, in inference mode."""
    by_name = tensor_args.named("inputs", inputs, session.graph)
    return ModelSpec(
        inputs=dict(enumerate(by_name.values())),
        input_names=list(by_name),
        outputs=outputs,
        eval_feeds=_eval_feeds(session.graph),
        open_store=lambda: SessionStore(session),
    )


class TensorFrontend:
    """``is_ordered`` is False if the user did not choose the order of ``inputs``."""

    def __init__(
        self, sess: tf.Session, outputs: Any, inputs: Any, feed_dict: Any, is_ordered: bool = True
    ) -> None:
        if not isinstance(sess, tf.Session | tf.InteractiveSession):
            raise TypeError(
                f"sess must be a session, not a {type(sess).__name__}; for a Keras model, use "
                "TFPredictor.from_keras"
            )
        self.session, graph = sess, sess.graph
        self.outputs = tensor_args.tensors("outputs", outputs, graph)
        self._feeds = _eval_feeds(graph)
        for tensor, value in (feed_dict or {}).items():
            tensor_args.graph_tensor("each key of feed_dict", tensor, graph)
            self._feeds[tensor] = tensor_args.feed_value(tensor, value)
        #: The dataset whose tensors the outputs are built on, if there is one.
        self.dataset = next(reversed(datasets_under(tf.nest.flatten(self.outputs))), None)
        if inputs is None and self.dataset is None:
            raise ValueError(
                "the outputs are built on no dataset's tensors; pass their placeholders as inputs="
            )
        self.inputs = GraphInputs(graph, self.dataset, inputs, is_ordered)

    def input_schema(self) -> Schema:
        return self.inputs.schema()

    def model_inputs(self, schema: Schema) -> ModelInputs:
        return self.inputs.model_inputs(self._bind(schema, self.outputs))

    def prediction(self, schema: Schema) -> ModelSpec:
        return self._spec(self._bind(schema, self.outputs), outputs=self.outputs)

    def prediction_by_position(self) -> ModelSpec:
        """The prediction for records that have a field for each input, in the inputs' order."""
        bound = dict(enumerate(self.inputs.by_name.values()))
        return self._spec(self.inputs.numbered(bound, len(bound)), outputs=self.outputs)

    def evaluation(self, schema: Schema, methods: Any, labels: Any, metrics: Any) -> ModelSpec:
        label_inputs: dict[int, tf.Tensor] = {}
        if labels is None and methods is not None:
            label_inputs, labels = self._default_labels(schema, metrics)
        outputs = None if methods is None else self.outputs
        spec = validation.eval_spec(self.session.graph, None, outputs, labels, methods, metrics, ())
        if not spec.metrics:
            raise ValueError("evaluate needs a val_method, such as Top1Accuracy(), or metrics=")
        bound = self._bind(schema, [*spec.means.values(), *spec.outputs, *spec.labels])
        return self._spec(bound | label_inputs, evaluation=spec)

    def _default_labels(self, schema: Schema, metrics: Any) -> tuple[dict[int, tf.Tensor], Any]:
        """Placeholders for the fields that the outputs do not need: by number, and as labels."""
        features = self._bind(schema, self.outputs)
        fed = self._bind(schema, list(filter(tf.is_symbolic_tensor, tensor_args.listed(metrics))))
        with self.session.graph.as_default():
            inputs = {
                number: fed[number]
                if number in fed
                else tf.placeholder(spec.dtype, [None, *spec.shape], "label")
                for number, spec in enumerate(schema.specs)
                if number not in features
            }
        labels, keys = list(inputs.values()), validation.keys_of(self.outputs)
        if not keys or len(keys) != len(labels):
            return inputs, labels
        columns, outputs = named_leaves(schema.tree), [named(str(key)) for key in keys]
        pairs = bind([columns[number] for number in inputs], outputs, is_ordered=False)
        return inputs, {keys[place]: labels[number] for place, number in pairs.items()}

    def _bind(self, schema: Schema, roots: Any) -> dict[int, tf.Tensor]:
        return self.inputs.bind_needed(schema, tf.nest.flatten(roots), list(self._feeds))

    def _spec(self, inputs: Mapping[int, tf.Tensor], **parts: Any) -> ModelSpec:
        store = SessionStore(self.session)
        return ModelSpec(inputs=inputs, eval_feeds=self._feeds, open_store=lambda: store, **parts)
