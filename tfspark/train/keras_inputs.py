"""Makes a ``TFDataset`` of what Keras's ``fit`` takes: arrays, a pipeline or a DataFrame."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.arguments import check_batch_size, check_float, check_int
from tfspark.data.schema import Split
from tfspark.dataset import TFDataset, distributed
from tfspark.dataset.derived import as_configured
from tfspark.frontends.keras.adapters import adapter_for
from tfspark.frontends.keras.frontend import KERAS_BATCH_SIZE
from tfspark.spark.holdout import tail_holdout
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.pandas_frames import ColumnList
from tfspark.spark.sources.tf_data import Given, read_tf_data
from tfspark.train.pandas_inputs import by_column, with_series_as_columns

_TF_DATA = tf.data.Dataset
_STEPS = {Split.TRAINING: "steps_per_epoch", Split.VALIDATION: "validation_steps"}
_NAMES = {Split.TRAINING: "x", Split.VALIDATION: "validation_data"}
_DATASET_OPTIONS = ("seed", "pad_values", "max_bad_records")


@dataclass(frozen=True)
class Fit:
    """One call's arguments. ``dataset`` pops the ``options`` that it uses."""

    model: Any
    batch_size: int | None
    epochs: range  # as the run's counter numbers them
    options: dict[str, Any]

    def dataset(self, x: Any, y: Any, validation: Any) -> TFDataset:
        options = self.options
        given = {split: options.pop(name, None) for split, name in _STEPS.items()}
        steps = {s: check_int(_STEPS[s], n, least=1) for s, n in given.items() if n is not None}
        share = options.pop("validation_split", 0) or 0
        share = check_float("validation_split", share, least=0, below=1)
        if (size := options.pop("validation_batch_size", None)) is not None:
            size = check_batch_size("validation_batch_size", size)
        if isinstance(x, TFDataset):
            _check_dataset_arguments(x, y, self.batch_size, validation, options)
        elif hasattr(type(x), "sparkSession"):
            x = self._of_frame(x, y, validation)
        elif is_pipeline(x) or is_pipeline(validation):
            x, size = self._of_pipelines(x, y, validation, steps, size), None
        else:
            x = self._of_arrays(x, y, validation)
        if share and validation is None:  # as in Keras, validation_data overrides it
            x = _with_tail_holdout(x, share)
        if steps or size:
            config = distributed(x := copy(x)).config
            config.validation_batch_size = size or config.validation_batch_size
            for split, count in steps.items():
                first = self.epochs.start if split == Split.TRAINING else 0
                config.amend_epochs(split, steps=count, first=first)
        return x

    def _pop(self, *names: str) -> dict[str, Any]:
        return {name: self.options.pop(name) for name in names if name in self.options}

    def _of_arrays(self, x: Any, y: Any, validation: Any) -> TFDataset:
        records = array_records(self.model, x, y, self.options.pop("sample_weight", None))
        if validation is not None:
            validation = self._validation_arrays(validation)
            if (len(records) == 1) != (len(validation) == 1):
                raise ValueError("y and validation_data must both have labels, or neither")
            records, validation = (
                _weighted_as(records, validation),
                _weighted_as(validation, records),
            )
        options = self._pop("shuffle", *_DATASET_OPTIONS)
        return TFDataset.from_ndarrays(records, self.batch_size, val_tensors=validation, **options)

    def _validation_arrays(self, validation: Any) -> tuple[Any, ...]:
        if not isinstance(validation, list | tuple) or not 1 <= len(validation) <= 3:
            raise TypeError(
                "validation_data must be arrays, as (x, y) or (x, y, sample_weight), a tf.data "
                f"dataset or a PyDataset, not a {type(validation).__name__}; a TFDataset takes its "
                "own validation records"
            )
        return array_records(self.model, *validation)

    def _of_frame(self, frame: Any, y: Any, validation: Any) -> TFDataset:
        features, labels = (self.options.pop(n, None) for n in ("feature_cols", "labels_cols"))
        weights = self.options.get("sample_weight")
        if y is not None or features is None or not isinstance(weights, str | None):
            raise ValueError(
                "a Spark DataFrame holds its own labels and weights; name its columns in "
                "feature_cols, labels_cols and sample_weight, and leave out y"
            )
        if weights is not None and weights not in tf.nest.flatten([features, labels]):
            listed = [labels] if isinstance(labels, str) else labels or []
            labels = (
                {**labels, weights: weights} if isinstance(labels, Mapping) else [*listed, weights]
            )
        options = self._pop("shuffle", "shapes", "types", *_DATASET_OPTIONS)
        return TFDataset.from_dataframe(
            frame, features, labels, self.batch_size, validation_df=validation, **options
        )

    def _of_pipelines(
        self, x: Any, y: Any, validation: Any, steps: Mapping[Split, int], size: int | None
    ) -> TFDataset:
        """As in Keras, a pipeline has its own batch size, and tf.data its own shuffling."""
        weights, rows = self.options.pop("sample_weight", None), self.batch_size or KERAS_BATCH_SIZE
        shuffles = self.options.pop("shuffle", True) and not isinstance(x, _TF_DATA)
        has_batches = is_pipeline(x)
        if not has_batches:
            x = _batches(array_records(self.model, x, y, weights), rows)
        elif y is not None or weights is not None:
            raise ValueError("x holds its own labels and weights; leave out y and sample_weight")
        elif not isinstance(x, _TF_DATA) and _length(x) is None:
            shuffles = False
        if not (validation is None or is_pipeline(validation)):
            validation = _batches(self._validation_arrays(validation), size or rows)
        epochs = {Split.TRAINING: max(1, len(self.epochs)), Split.VALIDATION: 1}
        most = {split: count * epochs[split] for split, count in steps.items()}
        given = Given(True, True, False, bool(shuffles), most, has_batches, _NAMES)
        config = DatasetConfig(self._pop(*_DATASET_OPTIONS))
        pipelines = (_as_tf_data(x), None if validation is None else _as_tf_data(validation))
        return TFDataset(as_configured(read_tf_data(*pipelines, given, config)))


def is_pipeline(x: Any) -> bool:
    """Whether it is a tf.data dataset, a ``PyDataset`` or tf-keras's ``Sequence``."""
    return isinstance(x, _TF_DATA) or hasattr(type(x), "on_epoch_end")


def scored_pipeline(x: Any) -> TFDataset:
    return TFDataset.from_tf_data_dataset(_as_tf_data(x), batch_outside=True)


def _as_tf_data(batches: Any) -> Any:
    if isinstance(batches, _TF_DATA):
        return batches
    length = _length(batches)

    def epoch() -> Iterator[Any]:
        getattr(batches, "on_epoch_begin", lambda: None)()
        for number in itertools.count() if length is None else range(length):
            yield _with_tuples(batches[number])
        batches.on_epoch_end()

    def spec(*parts: Any) -> tf.TensorSpec:
        """As in Keras, a size varies if it differs between the first two batches."""
        first, *_, last = (tf.convert_to_tensor(part) for part in (*parts, parts[-1]))
        shape = first.shape.most_specific_compatible_shape(last.shape)
        return tf.TensorSpec([None, *shape[1:]], first.dtype)

    if length == 0:
        raise ValueError("the PyDataset has no batches; check its __len__")
    firsts = [_with_tuples(batches[number]) for number in range(min(2, length or 2))]
    made = _TF_DATA.from_generator(epoch, output_signature=tf.nest.map_structure(spec, *firsts))
    if length is None:
        return made.repeat()
    return made.apply(tf.data.experimental.assert_cardinality(length))


def _length(batches: Any) -> int | None:
    """The number of batches in a ``PyDataset``, or None if it has no end."""
    return batches.num_batches if hasattr(type(batches), "num_batches") else len(batches)


def _batches(arrays: tuple[Any, ...], size: int) -> Any:
    return _TF_DATA.from_tensor_slices(_with_tuples(arrays)).batch(size)


def _with_tuples(part: Any) -> Any:
    """To tf.data a list is one array, and a tuple around a single part is a part too."""
    if isinstance(part, Mapping):
        return {key: _with_tuples(inner) for key, inner in part.items()}
    if isinstance(part, list | tuple) and not all(map(np.isscalar, part)):
        return _with_tuples(part[0]) if len(part) == 1 else tuple(map(_with_tuples, part))
    return np.asarray(part)


def array_records(model: Any, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
    if not (isinstance(x, Mapping | list | tuple) or hasattr(x, "__array__")):
        raise TypeError(
            f"x must be arrays, a TFDataset, a tf.data dataset or a PyDataset, not a "
            f"{type(x).__name__}"
        )
    if y is None and weights is not None:
        raise ValueError("on Spark, sample_weight goes with labels; pass y, or leave it out")
    x, y, weights = with_series_as_columns((*by_column(model, x, y), weights))
    if weights is not None and not tf.nest.is_nested(weights):
        # Keras 3 repeats the weights for each label. In a list, they cannot be taken for a label.
        is_repeated = adapter_for(model).package == "keras" and tf.nest.is_nested(y)
        weights = (
            tf.nest.map_structure(lambda _: weights, y)
            if is_repeated and not isinstance(y, ColumnList)
            else [weights]
        )
    return tuple(part for part in (x, y, weights) if part is not None)


def _check_dataset_arguments(
    dataset: TFDataset, y: Any, batch_size: int | None, validation: Any, options: dict[str, Any]
) -> None:
    """Refuse arguments that contradict the dataset. It pops ``shuffle`` and ``seed``."""
    if not (y is None and validation is None and batch_size in (None, dataset.batch_size)):
        raise ValueError("a TFDataset has its own labels, batch size and validation records")
    for name in ("shuffle", "seed", "pad_values"):
        if options.pop(name, None) not in (None, getattr(dataset, name)):
            raise ValueError(f"a TFDataset has its own {name}; pass {name}= where it is made")
    if not isinstance(options.get("sample_weight"), str | None):
        raise ValueError("a TFDataset holds its own weights; give sample_weight an input's name")


def _with_tail_holdout(dataset: TFDataset, share: float) -> TFDataset:
    if Split.VALIDATION in distributed(dataset).splits:
        raise ValueError(
            "the dataset has validation records already; leave out those or validation_split"
        )
    records = distributed(dataset).count(Split.TRAINING)
    is_first_held, is_last_held = tail_holdout(np.array([0, records - 1]), records, share)
    if is_first_held or not is_last_held:
        raise ValueError(
            f"validation_split={share} of {records} records leaves none to "
            f"{'train' if is_first_held else 'validate'} on; pass more records, or another share"
        )
    return TFDataset(distributed(dataset).with_holdout(share, tail_holdout))


def _weighted_as(records: tuple[Any, ...], others: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add weights of 1 to ``records`` if only ``others`` have weights."""
    if len(records) >= len(others):
        return records
    rows = len(tf.nest.flatten(records)[0])

    def ones(weights: Any) -> np.ndarray:
        weights = np.asarray(weights)
        return np.ones((rows, *weights.shape[1:]), weights.dtype)

    return (*records, tf.nest.map_structure(ones, others[-1]))
