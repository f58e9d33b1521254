"""``TFDataset`` and its constructors, one for each source."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, TypeAlias

import tensorflow.compat.v1 as tf
from pyspark.sql import DataFrame

from tfspark.adapt import layers
from tfspark.data.schema import Split
from tfspark.errors import filter_traceback
from tfspark.graph import placeholders
from tfspark.spark.core import RDD, SparkContext
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.sources.arrays import read_arrays
from tfspark.spark.sources.config import DatasetConfig, input_number, size_or_unset
from tfspark.spark.sources.dataframe import Columns, read_dataframe, read_parquet
from tfspark.spark.sources.rdd import read_rdd, read_strings
from tfspark.spark.sources.tf_data import read_tf_data
from tfspark.spark.sources.tfrecord import read_tfrecords

Transform: TypeAlias = Callable[[Any], Any]
Shape: TypeAlias = Sequence[int | None]
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
ColumnNames: TypeAlias = str | Sequence[Any] | Mapping[str, Any]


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


class TFDataset:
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
        seed: Fixes the order, the transform's random numbers and the random ops in training.
            By default one is drawn.
        transform: A function from a record to a new record, which the workers call again every
            epoch. Declared shapes and types describe its output.
        val_transform: The same for validation and scoring. The default is ``transform``, which
            must then not be random.
        features, labels: Each is ``(dtype, shape)``, or nested lists and dicts of those. Records
            are then ``(features, labels)``. Except in ``from_rdd``, they need ``transform``.
        bucket_by: The name of an input whose length varies, to batch records of similar length.
        bucket_boundaries: The increasing lengths at which a new bucket begins.
        memory_type: Accepted as in TFPark, and ignored. Records are always read from local disk.
    """

    has_batch = True  # ``tensors`` always keeps the batch axis
    batch_size: int = _setting("batch_size", size_or_unset)
    batch_per_thread: int = _setting("batch_per_thread", size_or_unset)
    hard_code_batch_size: bool = _setting("hard_code_batch_size")
    shuffle: bool = _setting("shuffle")
    seed: int = _setting("seed")

    def __init__(self, records: DistributedDataset) -> None:
        self._distributed = records

    @classmethod
    def from_rdd(
        cls,
        rdd: RDD,
        names: Sequence[str] | None = None,
        shapes: Sequence[Shape] | None = None,
        types: Sequence[Any] | None = None,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        val_rdd: RDD | None = None,
        features: Any = None,
        labels: Any = None,
        memory_type: str = "DRAM",
        sequential_order: bool = False,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from an RDD of lists, tuples, dicts or Rows, with a value for each input.

        Without ``shapes`` or ``features``, the RDD is read now to infer shapes and types.

        Args:
            rdd, val_rdd: The training and the validation records.
            names: The inputs' names. A dict or Row is matched by name, a list or tuple by position.
            shapes: Each input's shape without the batch axis. ``[]`` is a scalar, and ``None`` a
                size that varies.
            types: Each input's dtype. If only ``shapes`` is given, numbers are float32, and the
                first partition is read now to find the strings.
            batch_size, batch_per_thread, hard_code_batch_size, memory_type: See ``TFDataset``.
            sequential_order, shuffle, seed, bucket_by, bucket_boundaries: See ``TFDataset``.
            features, labels, transform, val_transform: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` are nested as declared, or else as the records are.

        Example:
            >>> from tfspark import TFDataset, init_nncontext
            >>> rdd = init_nncontext().parallelize([([0.5, 1.5], 0), ([2.5, 3.5], 1)], 1)
            >>> TFDataset.from_rdd(rdd, ["x", "y"], [[2], []], ["float32", "int32"])
            <TFDataset x: float32 [2], y: int32 []>
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        return cls(read_rdd(rdd, val_rdd, names, shapes, types, config))

    @classmethod
    def from_ndarrays(
        cls,
        tensors: Any,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        val_tensors: Any = None,
        memory_type: str = "DRAM",
        sequential_order: bool = False,
        shuffle: bool = True,
        *,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from NumPy arrays or pandas objects on the driver, which are copied now.

        Args:
            tensors, val_tensors: The training and the validation data: an array, or nested tuples,
                lists and dicts of arrays, with a row for each record. A pandas DataFrame of only
                numbers or only strings is one matrix; any other is a list of named inputs.
            batch_size, batch_per_thread, hard_code_batch_size, memory_type: See ``TFDataset``.
            sequential_order, shuffle, seed, bucket_by, bucket_boundaries: See ``TFDataset``.
            features, labels, transform, val_transform: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` are nested as the arrays are. float64 becomes float32.

        Example:
            >>> import numpy as np
            >>> from tfspark import TFDataset
            >>> dataset = TFDataset.from_ndarrays((np.ones((6, 2)), np.arange(6)), batch_size=3)
            >>> len(dataset), dataset.output_shapes
            (6, ([None, 2], [None]))
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        return cls(read_arrays(tensors, val_tensors, config))

    @classmethod
    def from_dataframe(
        cls,
        df: DataFrame,
        feature_cols: ColumnNames,
        labels_cols: ColumnNames | None = None,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_df: DataFrame | None = None,
        memory_type: str = "DRAM",
        sequential_order: bool = False,
        shuffle: bool = True,
        *,
        shapes: Mapping[str, Shape] | None = None,
        types: Mapping[str, Any] | None = None,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from columns of a Spark DataFrame.

        Args:
            df, validation_df: The training and the validation rows.
            feature_cols, labels_cols: A column's name, or nested lists and dicts of names.
            shapes, types: Shapes and dtypes by column name, which override the inferred ones.
            batch_size, batch_per_thread, hard_code_batch_size, memory_type: See ``TFDataset``.
            sequential_order, shuffle, seed, bucket_by, bucket_boundaries: See ``TFDataset``.
            features, labels, transform, val_transform: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` is ``(features, labels)``, nested as the names are.

        Example:
            >>> from pyspark.sql import SparkSession
            >>> from tfspark import TFDataset, init_nncontext
            >>> df = SparkSession(init_nncontext()).sql("SELECT array(0.5, 1.5) AS x, 1 AS y")
            >>> TFDataset.from_dataframe(df, "x", "y")
            <TFDataset x: float32 [2], y: int32 []>
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        columns = Columns(feature_cols, labels_cols, shapes, types)
        return cls(read_dataframe(df, validation_df, columns, config))

    @classmethod
    def from_parquet(
        cls,
        path: Paths,
        feature_cols: ColumnNames,
        labels_cols: ColumnNames | None = None,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_path: Paths | None = None,
        *,
        shuffle: bool = True,
        shapes: Mapping[str, Shape] | None = None,
        types: Mapping[str, Any] | None = None,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from columns of Parquet files, read in the order of their paths.

        Args:
            path, validation_path: A file, a folder (read with its subfolders), a pattern, or a
                list of those.
            feature_cols, labels_cols, shapes, types: As in ``from_dataframe``.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle, seed: See ``TFDataset``.
            features, labels, transform, val_transform, bucket_by, bucket_boundaries: Likewise.

        Returns:
            A dataset whose ``tensors`` is ``(features, labels)``, nested as the names are.
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        columns = Columns(feature_cols, labels_cols, shapes, types)
        return cls(read_parquet(path, validation_path, columns, config))

    @classmethod
    def from_string_rdd(
        cls,
        string_rdd: RDD,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_string_rdd: RDD | None = None,
        *,
        shuffle: bool = True,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from an RDD of ``str``.

        Args:
            string_rdd, validation_string_rdd: The training and the validation records.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle, seed: See ``TFDataset``.
            features, labels, transform, val_transform, bucket_by, bucket_boundaries: Likewise.

        Returns:
            A dataset of one scalar string input, encoded as UTF-8.
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        arguments = "string_rdd", "validation_string_rdd"
        return cls(read_strings(arguments, string_rdd, validation_string_rdd, config))

    @classmethod
    def from_bytes_rdd(
        cls,
        bytes_rdd: RDD,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_bytes_rdd: RDD | None = None,
        *,
        shuffle: bool = True,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from an RDD of ``bytes``.

        Args:
            bytes_rdd, validation_bytes_rdd: The training and the validation records.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle, seed: See ``TFDataset``.
            features, labels, transform, val_transform, bucket_by, bucket_boundaries: Likewise.

        Returns:
            A dataset of one scalar string input.
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        arguments = "bytes_rdd", "validation_bytes_rdd"
        return cls(read_strings(arguments, bytes_rdd, validation_bytes_rdd, config))

    @classmethod
    def from_tfrecord_file(
        cls,
        sc: SparkContext,
        file_path: Paths,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_file_path: Paths | None = None,
        sequential_order: bool = False,
        shuffle: bool = True,
        *,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from TFRecord files, which may be plain, GZIP or ZLIB.

        Args:
            sc: The SparkContext.
            file_path, validation_file_path: A file, a folder or a pattern. Pass several as a list,
                or separated by commas.
            batch_size, batch_per_thread, hard_code_batch_size: See ``TFDataset``.
            sequential_order, shuffle, seed, bucket_by, bucket_boundaries: See ``TFDataset``.
            features, labels, transform, val_transform: See ``TFDataset``.

        Returns:
            A dataset of one scalar string input, the serialized record.
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        return cls(read_tfrecords(sc, file_path, validation_file_path, config))

    @classmethod
    def from_tf_data_dataset(
        cls,
        dataset: Any,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_dataset: Any = None,
        sequential_order: bool = False,
        shuffle: bool = True,
        remove_checking: bool = False,
        batch_outside: bool = False,
        inter_threads: int | None = None,
        intra_threads: int | None = None,
        auto_shard_files: bool = False,
        *,
        features: Any = None,
        labels: Any = None,
        seed: int | None = None,
        transform: Transform | None = None,
        val_transform: Transform | None = None,
        bucket_by: str | None = None,
        bucket_boundaries: Sequence[int] | None = None,
    ) -> TFDataset:
        """Makes a dataset from a ``tf.data.Dataset``, which is read once, now, on the driver.

        Args:
            dataset, validation_dataset: The training and the validation elements.
            remove_checking: Skip the check that refuses a batched or repeated dataset.
            batch_outside: The dataset is batched, and tfspark should unbatch it.
            inter_threads, intra_threads, auto_shard_files: Accepted as in TFPark, and ignored.
            batch_size, batch_per_thread, hard_code_batch_size: See ``TFDataset``.
            sequential_order, shuffle, seed, bucket_by, bucket_boundaries: See ``TFDataset``.
            features, labels, transform, val_transform: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` are nested as the elements are.
        """
        config = DatasetConfig(
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
            features=features,
            labels=labels,
            transform=transform,
            val_transform=val_transform,
            bucket_by=bucket_by,
            bucket_boundaries=bucket_boundaries,
        )
        is_checked = not remove_checking
        return cls(read_tf_data(dataset, validation_dataset, is_checked, batch_outside, config))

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
    def adapt(self, layer: Any, input: str | Sequence[str] | None = None) -> None:
        """Adapts a Keras preprocessing layer to all the training records, on the executors.

        The layer sees what a model would: the transform's output, if there is one. Padding and
        validation records do not count.

        Args:
            layer: A ``Normalization``, ``StringLookup``, ``IntegerLookup``, ``TextVectorization``,
                ``Discretization`` or ``FeatureSpace``, of Keras 3 or tf-keras.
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
        return self._distributed.schema.map(lambda spec: spec.name)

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
        """The training records, before any transform."""
        return self._distributed.records(Split.TRAINING)

    @property
    def val_rdd(self) -> RDD | None:
        """The validation records, before any transform."""
        has_validation = Split.VALIDATION in self._distributed.splits
        return self._distributed.records(Split.VALIDATION) if has_validation else None

    def get_num_partitions(self) -> int:
        """Counts the partitions of the training records.

        Returns:
            The number of partitions of ``rdd``.
        """
        split = self._distributed.splits[Split.TRAINING]
        if isinstance(split.rdd, RDD):
            return split.rdd.getNumPartitions()
        return len(split.partition_stats())

    def __len__(self) -> int:
        """The number of training records. The first call reads them."""
        return self._distributed.splits[Split.TRAINING].count()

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
