"""TFPark's classes, with the arguments that its various releases gave them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark import dataset
from tfspark.compat.backward import Backward
from tfspark.compat.frozen import open_frozen
from tfspark.compat.keras_model import with_compiled_clipping
from tfspark.compat.paths import ADVICE
from tfspark.compat.summaries import Summaries
from tfspark.frontends import tensor_args
from tfspark.log import warn
from tfspark.optim.methods import OptimMethod
from tfspark.predict import tfnet
from tfspark.train import optimizer
from tfspark.train.history import History

# What came after the first three arguments in releases 0.4 to 0.6.
_CONSTRUCTOR = (
    "dataset inputs grads variables graph val_outputs val_labels val_method val_split "
    "tensors_with_value session_config clip_norm clip_value metrics updates freeze"
)
_FROM_LOSS = (
    "val_outputs val_labels val_method val_split clip_norm clip_value metrics tensor_with_value"
)
_EARLY_FROM_KERAS = "keras_model dataset optimizer val_split"
_FROM_KERAS = "keras_model dataset session_config model_dir metrics optimizer"


def _by_name(names: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if len(arguments) > len(names.split()):
        raise TypeError("too many arguments; pass the later ones by name")
    given = dict(zip(names.split(), arguments, strict=False))
    if twice := sorted(given.keys() & keywords.keys()):
        raise TypeError(f"{twice[0]} is given both by position and by name; pass it once")
    return {**given, **keywords}


class TFDataset(dataset.TFDataset):
    @classmethod
    def from_rdd(cls, *arguments: Any, **keywords: Any) -> Any:
        if "batch_pre_thread" in keywords:
            keywords["batch_per_thread"] = keywords.pop("batch_pre_thread")
        return super().from_rdd(*arguments, **keywords)

    @classmethod
    def from_image_set(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"BigDL's JVM data types are not offered; {ADVICE['ImageSet']}")

    from_text_set = from_feature_set = from_image_set


class TFOptimizer(optimizer.TFOptimizer, Summaries):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > 6 or any(isinstance(a, dataset.TFDataset) for a in arguments[3:4]):
            arguments, keywords = arguments[:3], _by_name(_CONSTRUCTOR, arguments[3:], keywords)
        super().__init__(*arguments, **keywords)
        self._model_dir = keywords.get("model_dir")

    @classmethod
    def from_loss(cls, *arguments: Any, **keywords: Any) -> optimizer.TFOptimizer:
        """The fourth argument is ``inputs`` if a dataset is given, and else ``val_outputs``."""
        later = (*arguments[4:5], keywords.get("dataset"))
        has_dataset = any(isinstance(each, dataset.TFDataset) for each in later)
        if any(each is not None for each in arguments[3:4]) and not has_dataset:
            arguments, keywords = arguments[:3], _by_name(_FROM_LOSS, arguments[3:], keywords)
        return super().from_loss(*arguments, **keywords)

    @classmethod
    def from_keras(cls, *arguments: Any, **keywords: Any) -> optimizer.TFOptimizer:
        is_early = any(isinstance(each, OptimMethod | Mapping | float) for each in arguments[2:4])
        renamed = {"optim_method": "optimizer", "val_spilt": "val_split"}
        keywords = {renamed.get(name, name): value for name, value in keywords.items()}
        given = _by_name(_EARLY_FROM_KERAS if is_early else _FROM_KERAS, arguments, keywords)
        given = with_compiled_clipping(given.get("keras_model"), given)
        made: Any = super().from_keras(**given)
        made._model_dir = given.get("model_dir")
        return made

    @property
    def estimator(self) -> TFOptimizer:
        return self

    @property
    def tf_model(self) -> Any:
        """TFPark's way to the weights: ``tf_model.training_helper_layer.get_weights()``."""
        return SimpleNamespace(training_helper_layer=SimpleNamespace(get_weights=self._weights))

    def set_tensorboard(self, log_dir: str | os.PathLike[str], app_name: str) -> None:
        super().set_tensorboard(log_dir, app_name)
        self._attach_summaries(self, None)

    def optimize(self, *arguments: Any, **keywords: Any) -> History:
        run = optimizer.run_of(self)
        if run.train_summary is None and run.val_summary is None:
            self._attach_summaries(self, self._model_dir)
        if run.clipping.norm is not None and run.clipping.bounds is not None:
            warn(
                "gradients are clipped by value and then by norm, but Analytics Zoo took the norm "
                "before any clipping; set only one of the two to get its result"
            )
        return super().optimize(*arguments, **keywords)

    def _weights(self) -> list[np.ndarray]:
        """The trainable variables' values, in the order of their tensors' names."""
        trainer = optimizer.run_of(self).trainer
        variables = sorted(trainer.model.variables.values(), key=lambda each: each.name)
        trainable = (each.op.name for each in variables if each.trainable)
        return list(trainer.variable_store.read(trainable).values())


class TFNet(tfnet.TFNet):
    _backward: Backward | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        tf_session_config: tf.ConfigProto | None = None,
    ) -> None:
        super().__init__(*open_frozen(path, input_names, output_names, tf_session_config))

    @classmethod
    def from_export_folder(
        cls, folder: str | os.PathLike[str], tf_session_config: tf.ConfigProto | None = None
    ) -> TFNet:
        return cls(folder, tf_session_config=tf_session_config)

    @classmethod
    def from_session(
        cls,
        sess: tf.Session,
        inputs: Any,
        outputs: Any,
        generate_backward: bool = False,
        allow_non_differentiable_input: bool = True,
        tf_session_config: tf.ConfigProto | None = None,
    ) -> tfnet.TFNet:
        """With ``generate_backward``, the ops for ``backward`` are added to the session's graph."""
        made: Any = super().from_session(sess, inputs, outputs, tf_session_config=tf_session_config)
        if generate_backward:
            fed = tensor_args.named("inputs", inputs, sess.graph)
            # ``forward`` takes only the inputs that the outputs need, under the same names.
            sources = [fed[name] for name in tfnet.input_names_of(made)]
            made._backward = Backward(
                sess, sources, outputs, allow_non_differentiable_input, tf_session_config
            )
        return made

    def backward(self, input: Any, grad_output: Any) -> Any:
        """Return the gradient for each input, given one for each output."""
        if self._backward is None:
            raise ValueError("backward needs TFNet.from_session(..., generate_backward=True)")
        return self._backward.run(tfnet.input_arrays(self, input), grad_output)
