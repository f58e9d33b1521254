"""``TFDataset``'s constructors, one for each source."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias, Unpack

from pyspark.sql import DataFrame

from tfspark.arguments import takes
from tfspark.dataset import derived, mixing
from tfspark.dataset.options import Options, SourceOptions
from tfspark.spark.core import RDD, SparkContext
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.sources.arrays import read_arrays
from tfspark.spark.sources.config import DatasetConfig
from tfspark.spark.sources.dataframe import Columns, read_dataframe, read_parquet
from tfspark.spark.sources.rdd import read_rdd, read_strings
from tfspark.spark.sources.tf_data import Given, read_tf_data
from tfspark.spark.sources.tfrecord import read_tfrecords

Shape: TypeAlias = Sequence[int | None]
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
ColumnNames: TypeAlias = str | Sequence[Any] | Mapping[str, Any]


class Constructors:
    """The base of ``TFDataset``, whose docstring describes the arguments that they share."""

    def __init__(self, records: DistributedDataset) -> None:
        self._distributed = records

    @classmethod
    def _of(cls, read: DistributedDataset) -> Self:
        return cls(derived.as_configured(read))

    @classmethod
    @takes(Options)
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
        **options: Unpack[Options],
    ) -> Self:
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
            sequential_order, shuffle: See ``TFDataset``.
            features, labels: Each is ``(dtype, shape)``, or nested lists and dicts of those.
                Records are then ``(features, labels)``.

        Returns:
            A dataset whose ``tensors`` are nested as declared, or else as the records are.

        Example:
            >>> from tfspark import TFDataset, init_nncontext
            >>> rdd = init_nncontext().parallelize([([0.5, 1.5], 0), ([2.5, 3.5], 1)], 1)
            >>> TFDataset.from_rdd(rdd, ["x", "y"], [[2], []], ["float32", "int32"])
            <TFDataset x: float32 [2], y: int32 []>
        """
        config = DatasetConfig(locals())
        return cls._of(read_rdd(rdd, val_rdd, names, shapes, types, config))

    @classmethod
    @takes(SourceOptions)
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
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from NumPy arrays or pandas objects on the driver, which are copied now.

        Args:
            tensors, val_tensors: The training and the validation data: an array, or nested tuples,
                lists and dicts of arrays, with a row for each record. A pandas DataFrame of only
                numbers or only strings is one matrix; any other is a list of named inputs.
            batch_size, batch_per_thread, hard_code_batch_size, memory_type: See ``TFDataset``.
            sequential_order, shuffle: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` are nested as the arrays are. float64 becomes float32.

        Example:
            >>> import numpy as np
            >>> from tfspark import TFDataset
            >>> dataset = TFDataset.from_ndarrays((np.ones((6, 2)), np.arange(6)), batch_size=3)
            >>> len(dataset), dataset.output_shapes
            (6, ([None, 2], [None]))
        """
        config = DatasetConfig(locals())
        return cls._of(read_arrays(tensors, val_tensors, config))

    @classmethod
    @takes(SourceOptions)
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
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from columns of a Spark DataFrame.

        Args:
            df, validation_df: The training and the validation rows.
            feature_cols, labels_cols: A column's name, or nested lists and dicts of names.
            shapes, types: Shapes and dtypes by column name, which override the inferred ones.
            batch_size, batch_per_thread, hard_code_batch_size, memory_type: See ``TFDataset``.
            sequential_order, shuffle: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` is ``(features, labels)``, nested as the names are.

        Example:
            >>> from pyspark.sql import SparkSession
            >>> from tfspark import TFDataset, init_nncontext
            >>> df = SparkSession(init_nncontext()).sql("SELECT array(0.5, 1.5) AS x, 1 AS y")
            >>> TFDataset.from_dataframe(df, "x", "y")
            <TFDataset x: float32 [2], y: int32 []>
        """
        config = DatasetConfig(locals())
        columns = Columns(feature_cols, labels_cols, shapes, types)
        return cls._of(read_dataframe(df, validation_df, columns, config))

    @classmethod
    @takes(SourceOptions)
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
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from columns of Parquet files, read in the order of their paths.

        Args:
            path, validation_path: A file, a folder (read with its subfolders), a pattern, or a
                list of those.
            feature_cols, labels_cols, shapes, types: As in ``from_dataframe``.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` is ``(features, labels)``, nested as the names are.
        """
        config = DatasetConfig(locals())
        columns = Columns(feature_cols, labels_cols, shapes, types)
        return cls._of(read_parquet(path, validation_path, columns, config))

    @classmethod
    @takes(SourceOptions)
    def from_string_rdd(
        cls,
        string_rdd: RDD,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_string_rdd: RDD | None = None,
        *,
        shuffle: bool = True,
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from an RDD of ``str``.

        Args:
            string_rdd, validation_string_rdd: The training and the validation records.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle: See ``TFDataset``.

        Returns:
            A dataset of one scalar string input, encoded as UTF-8.
        """
        config = DatasetConfig(locals())
        arguments = "string_rdd", "validation_string_rdd"
        return cls._of(read_strings(arguments, string_rdd, validation_string_rdd, config))

    @classmethod
    @takes(SourceOptions)
    def from_bytes_rdd(
        cls,
        bytes_rdd: RDD,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_bytes_rdd: RDD | None = None,
        *,
        shuffle: bool = True,
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from an RDD of ``bytes``.

        Args:
            bytes_rdd, validation_bytes_rdd: The training and the validation records.
            batch_size, batch_per_thread, hard_code_batch_size, shuffle: See ``TFDataset``.

        Returns:
            A dataset of one scalar string input.
        """
        config = DatasetConfig(locals())
        arguments = "bytes_rdd", "validation_bytes_rdd"
        return cls._of(read_strings(arguments, bytes_rdd, validation_bytes_rdd, config))

    @classmethod
    @takes(SourceOptions)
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
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from TFRecord files, which may be plain, GZIP or ZLIB.

        Args:
            sc: The SparkContext.
            file_path, validation_file_path: A file, a folder or a pattern. Pass several as a list,
                or separated by commas.
            batch_size, batch_per_thread, hard_code_batch_size: See ``TFDataset``.
            sequential_order, shuffle: See ``TFDataset``.

        Returns:
            A dataset of one scalar string input, the serialized record.
        """
        config = DatasetConfig(locals())
        return cls._of(read_tfrecords(sc, file_path, validation_file_path, config))

    @classmethod
    @takes(SourceOptions)
    def from_tf_data_dataset(
        cls,
        dataset: Any,
        batch_size: int | None = None,
        batch_per_thread: int | None = None,
        hard_code_batch_size: bool = False,
        validation_dataset: Any = None,
        sequential_order: bool = False,
        shuffle: bool | None = None,
        remove_checking: bool = False,
        batch_outside: bool = False,
        inter_threads: int | None = None,
        intra_threads: int | None = None,
        auto_shard_files: bool = False,
        **options: Unpack[SourceOptions],
    ) -> Self:
        """Makes a dataset from a ``tf.data`` pipeline, which may be the one written for ``fit``.

        The driver reads the pipeline's source now, and the workers run its maps in every epoch.
        A random stage that cannot move to the workers is refused.

        Args:
            dataset, validation_dataset: The training and the validation pipeline.
            batch_size: By default the pipeline's, or 32 if it makes no batches.
            shuffle: True shuffles even if the pipeline does not. That is the default for a
                pipeline that makes no batches.
            batch_outside: The elements are batches, as a generator's may be. A ``batch_size``
                then replaces theirs.
            remove_checking: Each element is one record, even after a ``batch()``.
            inter_threads, intra_threads, auto_shard_files: Accepted as in TFPark, and ignored.
            batch_per_thread, hard_code_batch_size, sequential_order: See ``TFDataset``.

        Returns:
            A dataset whose ``tensors`` are nested as the elements are.
        """
        config = DatasetConfig(locals())
        has_size = {batch_size, batch_per_thread} - {None, -1}
        given = Given(
            batch_outside, not remove_checking, bool(has_size), not sequential_order and shuffle
        )
        return cls._of(read_tf_data(dataset, validation_dataset, given, config))

    @classmethod
    def sample_from_datasets(
        cls,
        datasets: Sequence[Constructors],
        weights: Sequence[float],
        *,
        records: int | None = None,
    ) -> Self:
        """Mixes datasets in given shares, to balance classes or sources. No record is copied.

        Each dataset's records are all drawn once before any is drawn again. The validation
        records are those of all the datasets, each once.

        Args:
            datasets: Datasets whose records are alike, after any maps. The first gives its batch
                size, its seed and its other settings.
            weights: Each dataset's share of an epoch. They need not add up to 1.
            records: How many records an epoch draws; by default, as many as the datasets have.

        Returns:
            A dataset for training, whose ``len`` is ``records``.

        Example:
            >>> import numpy as np
            >>> from tfspark import TFDataset
            >>> rare = TFDataset.from_ndarrays((np.ones((3, 2)), np.ones(3)), batch_size=8)
            >>> usual = TFDataset.from_ndarrays((np.zeros((97, 2)), np.zeros(97)), batch_size=8)
            >>> len(TFDataset.sample_from_datasets([rare, usual], [0.5, 0.5], records=40))
            40
        """
        listed = list(datasets) if isinstance(datasets, list | tuple) else []
        if not listed or not all(isinstance(each, Constructors) for each in listed):
            raise TypeError(f"datasets must be a list of TFDatasets, not {datasets!r:.80}")
        return cls(mixing.sampled([each._distributed for each in listed], weights, records))
