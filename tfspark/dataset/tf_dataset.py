"""``TFDataset``: what a dataset offers once it is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, Self

import tensorflow.compat.v1 as tf

from tfspark.adapt import layers
from tfspark.data.schema import Split
from tfspark.dataset import derived
from tfspark.dataset.constructors import Constructors
from tfspark.errors import filter_traceback
from tfspark.graph import placeholders
from tfspark.spark.core import RDD
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.sources.config import input_number, size_or_unset


def distributed(dataset: TFDataset) -> DistributedDataset:
    """Returns the Spark side of a dataset, for tfspark's other packages."""
    return dataset._distributed


def with_doubles(dataset: TFDataset, names: Iterable[str] | None = None) -> TFDataset:
    """Returns the dataset with these inputs as float64, if they are doubles in the source.

    A model that takes doubles or integers needs that, since float32 rounds ids above 2**24.
    """
    records = dataset._distributed.with_doubles(names)
    return dataset if records is dataset._distributed else type(dataset)(records)


def _setting(name: str, check: Callable[[str, Any], Any] = lambda _, value: value) -> Any:
    """Returns a property kept in the ``DatasetConfig``, where training and scoring read it."""
    return property(
        lambda dataset: getattr(dataset._distributed.config, name),
        lambda dataset, value: setattr(dataset._distributed.config, name, check(name, value)),
        doc=f"The dataset's ``{name}``, which can be changed. See ``TFDataset``.",
    )


class TFDataset(Constructors):
    """Records held by Spark, to be fed to a TensorFlow graph or a Keras model.

    Make one with a ``from_*`` method.

    Args:
        records: Internal. The ``from_*`` methods supply it.

    Arguments of the ``from_*`` methods:
        batch_size: The records in one step, over all workers together. The default is 32.
        batch_per_thread: The rows in one run of the model, for a dataset that is only scored.
        hard_code_batch_size: Fix the placeholders' first size at ``batch_size`` divided by the
            cluster's task slots.
        shuffle: Shuffle all records once, and reorder them every epoch.
        sequential_order: True is the same as ``shuffle=False``.
        memory_type: Accepted as in TFPark, and ignored. Records are always read from local disk.
    """

    has_batch = True  # ``tensors`` always keeps the batch axis
    batch_size: int = _setting("batch_size", size_or_unset)
    batch_per_thread: int = _setting("batch_per_thread", size_or_unset)
    hard_code_batch_size: bool = _setting("hard_code_batch_size")
    shuffle: bool = _setting("shuffle")
    seed: int = _setting("seed")

    @property
    def tensors(self) -> Any:
        """The inputs as placeholders of the default graph, each with a leading batch axis.

        They are nested as the records are: a list, a dict, or ``(features, labels)``.
        """
        return self._distributed.schema.nest(self._placeholders().inputs)

    @property
    def feature_tensors(self) -> Any:
        """The features in ``tensors``, for records that are ``(features, labels)``."""
        return self._part(0, "feature_tensors")

    @property
    def label_tensors(self) -> Any:
        """The labels in ``tensors``, for records that are ``(features, labels)``."""
        return self._part(1, "label_tensors")

    def ragged(self, name: str) -> tf.RaggedTensor:
        """Gives an input whose length varies, without its padding.

        Args:
            name: The input's name.

        Returns:
            A ragged tensor. ``row_lengths()`` are the true lengths, any of which may be 0.
            ``values`` joins all the records, and ``value_rowids()`` gives each value's record.
        """
        number = input_number(self._distributed.schema, "ragged", name)
        if not self._distributed.schema.specs[number].shape:
            raise ValueError(f"{name!r} is a scalar, so it has no length; take it from .tensors")
        return self._placeholders().ragged(number)

    def sparse(self, name: str) -> tf.SparseTensor:
        """Gives an input of vectors as a sparse tensor. Sparse vectors are then never made dense.

        Args:
            name: The input's name. Its records must be vectors of numbers, all of one size.

        Returns:
            A sparse tensor with a row for each record. It holds the elements that are not zero,
            in order.
        """
        number = input_number(self._distributed.schema, "sparse", name)
        spec = self._distributed.schema.specs[number]
        if not spec.is_numeric_vector or spec.varies:
            raise ValueError(
                f"sparse needs vectors of numbers that all have one size, but {name!r} is {spec}; "
                "make the records such vectors, or take the input from .tensors or .ragged"
            )
        return self._placeholders().sparse(number)

    @filter_traceback
    def map(self, fn: Callable[..., Any], *, training_only: bool = False) -> Self:
        """Adds a function of TensorFlow ops, which the workers run on each record in every epoch.

        It is traced now. Its random ops draw from the seed, the epoch and the record.

        Args:
            fn: What ``tf.data.Dataset.map`` takes: a function of one record's parts, which returns
                dense tensors, nested in tuples and dicts.
            training_only: Leave it out of validation, scoring and the export, as for augmentation.
                Only such a map may be random. It must keep the record's nesting and types.

        Returns:
            A new dataset, which shares this one's cached records.

        Example:
            >>> import numpy as np, tensorflow as tf
            >>> from tfspark import TFDataset
            >>> raw = TFDataset.from_ndarrays((np.array(["1,2", "3,4"]), np.arange(2)))
            >>> raw.map(lambda line, y: (tf.stack(tf.io.decode_csv(line, [0.0, 0.0])), y))
            <TFDataset input_0: float32 [2], input_1: int64 []>
        """
        return type(self)(derived.mapped(self._distributed, fn, training_only))

    @property
    def pad_values(self) -> dict[str, Any]:
        """The stated pad values, by input name. Set it for an input that a map makes."""
        specs = self._distributed.schema.specs
        return {spec.name: spec.pad_value for spec in specs if spec.pad_value is not None}

    @pad_values.setter
    def pad_values(self, values: Mapping[str, Any]) -> None:
        self._distributed = derived.with_pad_values(self._distributed, values)

    @property
    def bad_records(self) -> list[str]:
        """The error of each record that ``max_bad_records`` leaves out. This reads the records."""
        return [each for split in self._distributed.splits.values() for each in split.left_out()]

    @filter_traceback
    def adapt(self, layer: Any, input: str | Sequence[str] | None = None) -> None:
        """Adapts Keras preprocessing layers to all the training records, on the executors.

        The layer sees what a model would: the transform's output, if there is one. Padding and
        validation records do not count.

        Args:
            layer: A ``Normalization``, ``StringLookup``, ``IntegerLookup``, ``TextVectorization``,
                ``Discretization`` or ``FeatureSpace``, of Keras 3 or tf-keras. Or a dict
                ``{input: layer}``, whose layers share their passes over the records. Its key may be
                a tuple of names, and its value a list of layers.
            input: The name of the input that the layer gets, or a list of names, which are joined.
                By default, the features. A ``FeatureSpace`` finds its inputs by name.

        Example:
            >>> import keras
            >>> import numpy as np
            >>> from tfspark import TFDataset
            >>> columns = {"plan": np.array(["pro", "free", "free"]), "age": np.arange(3)}
            >>> lookup = keras.layers.StringLookup()
            >>> TFDataset.from_ndarrays(columns).adapt(lookup, "plan")
            >>> print(*lookup.get_vocabulary())
            [UNK] free pro
        """
        layers.adapt(self._distributed, layer, input)

    @property
    def input_names(self) -> Any:
        """The inputs' names, in the structure of ``tensors``."""
        return self._distributed.schema.nested_names

    @property
    def output_shapes(self) -> Any:
        """The placeholders' shapes, in the structure of ``tensors``."""
        rows = self._distributed.fixed_rows()
        return self._distributed.schema.map(lambda spec: [rows, *spec.shape])

    @property
    def tensor_structure(self) -> Any:
        """A ``tf.TensorSpec`` for each input of one record, in the structure of ``tensors``."""
        return self._distributed.schema.map(
            lambda spec: tf.TensorSpec(spec.shape, spec.dtype, spec.name)
        )

    @property
    def rdd(self) -> RDD:
        """The training records, before any transform or ``map``."""
        return derived.records(self._distributed, Split.TRAINING)

    @property
    def val_rdd(self) -> RDD | None:
        """The validation records, before any transform or ``map``."""
        has_validation = Split.VALIDATION in self._distributed.splits
        return derived.records(self._distributed, Split.VALIDATION) if has_validation else None

    def get_num_partitions(self) -> int:
        """Counts the partitions of the training records.

        Returns:
            The number of partitions of ``rdd``.
        """
        split = self._distributed.splits[Split.TRAINING]
        if isinstance(split.rdd, RDD):
            return split.rdd.getNumPartitions()
        return len(split.segments())

    def __len__(self) -> int:
        """The number of training records, or of those that an epoch samples. This reads them."""
        sampled = self._distributed.config.epochs[Split.TRAINING].records
        return sampled or self._distributed.splits[Split.TRAINING].count()

    def __bool__(self) -> bool:
        return True  # otherwise ``if dataset:`` would start a Spark job

    def __copy__(self) -> TFDataset:
        """The copy shares the cached records, but has settings of its own."""
        records = self._distributed
        return type(self)(DistributedDataset(records.schema, records.splits, copy(records.config)))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._distributed.schema.specs)
        return f"<TFDataset {inputs}>"

    def _placeholders(self) -> placeholders.Placeholders:
        own = placeholders.placeholders_of(placeholders.default_graph()).get(self)
        if own is None:
            own = placeholders.Placeholders(
                self._distributed.schema.specs, self._distributed.fixed_rows()
            )
            placeholders.register(self, own)
        return own

    def _part(self, index: int, name: str) -> Any:
        if not isinstance(self._distributed.schema.tree, tuple):
            raise ValueError(f"{name} needs a dataset declared with features=; use .tensors")
        return (*self.tensors, None)[index]
