"""The records to score. They come from training's sources, but are read lazily and not cached."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from pyspark.sql import DataFrame

from tfspark.arguments import check_batch_size
from tfspark.compiler import extraction
from tfspark.compiler.inference_graph import BatchPlan
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.row_independence import plan_prediction
from tfspark.compiler.scoring_rows import choose_rows
from tfspark.data.arrow import arrow_to_blocks
from tfspark.data.blocks import PICKLED
from tfspark.data.encoding import Reader, blocks_in
from tfspark.data.projection import to_projected_blocks
from tfspark.data.schema import Schema, Split
from tfspark.errors import DataError
from tfspark.graph.garbage_collection import rare_collections
from tfspark.graph.maps.program import Maps
from tfspark.spark import backends, jobs
from tfspark.spark.backend import Backend, Partitions
from tfspark.spark.cached_split import CachedSplit, Source, identity_reader
from tfspark.spark.connect.partitions import FramePartitions
from tfspark.spark.core import RDD
from tfspark.spark.distributed_dataset import DistributedDataset
from tfspark.spark.scoring import parquet_columns, udf
from tfspark.spark.scoring.batch_predictor import BatchPredictor
from tfspark.spark.scoring.model_broadcast import BroadcastModel
from tfspark.spark.scoring.partition_reader import PartitionReader, without_labels
from tfspark.spark.serialization import current_settings, make_transform, to_pickled_blocks
from tfspark.spark.sources import dataframe_columns
from tfspark.spark.sources.dataframe import dataframe_source, raw_schema
from tfspark.spark.sources.dataframe_columns import ResolvedColumn
from tfspark.spark.sources.rdd import rdd_source

DEFAULT_ROWS = 128


@dataclass(frozen=True, eq=False)
class Records:
    """Records and how to read them. Without ``data``, this is a template for ``with_data``."""

    schema: Schema  # of what the model gets
    stored: Schema  # before the transform
    rows: int | None = None  # in one run of the model, if the user has said so
    transform: Callable[[Any], Any] | None = None
    maps: Maps | None = None  # which follow the transform
    seed: int = 0
    data: DataFrame | RDD | Source | None = None
    columns: Sequence[str] = ()  # of a DataFrame, one for each stored input
    is_limited: bool = False  # whether ``rows`` is meant for scoring, and not a training batch

    @classmethod
    def from_dataset(cls, dataset: DistributedDataset, keeps_frame: bool = True) -> Records:
        """Return a dataset's training records, to be read as its validation records are.

        Its bad records are left out, unless it ``keeps_frame``, whose every row gets a result.
        """
        split, config = dataset.splits[Split.TRAINING], dataset.config
        data, columns = split.source.frame or (split.source.rdd or split.source, ())
        if config.skips_bad and not (keeps_frame and split.source.frame):
            data = replace(
                split.source, partitions=partial(_good_blocks, split), read=identity_reader
            )
        function = config.transforms.get(Split.VALIDATION)
        maps = function if isinstance(function, Maps) else None
        return cls(
            schema=dataset.schema,
            stored=split.stored,
            rows=max(config.batch_size, config.batch_per_thread),
            transform=function if maps is None else maps.transform,
            maps=maps,
            seed=config.seed,
            data=data,
            columns=columns,
            is_limited=config.batch_per_thread > 0,
        )

    def for_others(self) -> Records:
        """Return a template for other records, which are like a tf.data pipeline's elements."""
        if self.maps is None or self.maps.pipeline is None:
            return self
        return replace(self, stored=self.maps.pipeline.schema, maps=self.maps.after_pipeline())

    @property
    def is_processed(self) -> bool:
        return self.transform is not None or self.maps is not None

    @property
    def given(self) -> Schema:
        """The schema of the records after the transform, and before the maps."""
        return self.schema if self.maps is None else self.maps.given

    def needed(self, used: Sequence[int]) -> tuple[int, ...]:
        """The numbers in ``given`` of the inputs from which these of the model are made."""
        return tuple(used) if self.maps is None else self.maps.needs(used)

    def with_data(self, data: RDD | DataFrame, columns: Mapping[int, str]) -> Records:
        """Return ``data``, read as these are. ``columns`` overrides names, by input number."""
        if isinstance(data, RDD):
            return replace(self, data=data)
        own = self.columns or self.frame_schema.names
        chosen = [columns.get(number, name) for number, name in enumerate(own)]
        return replace(self, stored=self.frame_schema, data=data, columns=chosen)

    @property
    def frame_schema(self) -> Schema:
        """The schema of such records when they are rows of a DataFrame."""
        return self.given if self.stored == PICKLED else Schema(self.stored.tree)

    @property
    def backend(self) -> Backend:
        return self.data.backend if isinstance(self.data, Source) else backends.of(self.data)

    @property
    def batch_rows(self) -> int:
        return self.rows or DEFAULT_ROWS

    def plan(self, model: ModelSpec) -> BatchPlan:
        rows = self.batch_rows if self.is_limited else choose_rows(model, self.batch_rows)
        return plan_prediction(model, self.schema, rows)

    def with_rows(self, what: str, rows: int) -> Records:
        return replace(self, rows=check_batch_size(what, rows), is_limited=True)

    @rare_collections()
    def batch_predictor(self, model: ModelSpec, plan: BatchPlan | None = None) -> BatchPredictor:
        """Broadcast the model to run on these records, with the weights as they are now.

        By default, its runs are planned so that each record gets the outputs that it gets alone.
        """
        plan = plan or self.plan(model)
        net = extraction.extract(model)
        if not net.inputs:
            raise ValueError("the outputs depend on none of the records' inputs")
        names = (not self.is_processed and self.columns) or self.schema.names
        broadcast = BroadcastModel.create(self.backend, net)
        return BatchPredictor(broadcast, names, plan)

    def blocks(self, used: tuple[int, ...]) -> Partitions:
        """Return the blocks that hold the inputs with these numbers."""
        source, stored = self._source(self.needed(used))
        return source.partitions(stored).mapPartitions(self._reader(source.read, stored, used))

    def predictions(self, predictor: BatchPredictor, column: str) -> RDD | DataFrame:
        """Return the DataFrame with the predictions in ``column``, or else an RDD of them.

        Under Spark Connect, a DataFrame with only that column takes the RDD's place.
        """
        frame, used = self.data, predictor.used
        if not isinstance(frame, DataFrame):
            if isinstance(blocks := self.blocks(used), FramePartitions):
                return udf.only_predictions(blocks, column, predictor)
            return cast(RDD, blocks).mapPartitions(predictor.predictions)
        records = self._with_optional_labels(frame)
        stored, found = records._resolve_columns(frame, self.needed(used))
        read = records._reader(arrow_to_blocks, stored, used)
        in_files = parquet_columns.names_in_files(frame, found)
        given = parquet_columns.row_addresses() if in_files else [each.column() for each in found]
        return udf.with_predictions(
            frame, given, column, udf.ColumnPredictor(read, predictor, in_files)
        )

    def collect(self, predictor: BatchPredictor) -> list[Any]:
        """Return each record's prediction."""
        predictions = self.blocks(predictor.used).mapPartitions(predictor.predictions)
        return jobs.collect(predictions, "predicting")

    def _source(self, used: tuple[int, ...]) -> tuple[Source, Schema]:
        """Return the source and the schema to read it with. Both skip unused inputs if able."""
        if isinstance(self.data, Source):
            return self.data, self.stored
        if isinstance(self.data, DataFrame):
            stored, found = self._resolve_columns(self.data, used)
            return dataframe_source("given", self.data, found, self.columns), stored
        assert self.data is not None
        if self.transform is not None:
            return rdd_source(self.data, to_pickled_blocks), PICKLED
        return rdd_source(self.data, partial(to_projected_blocks, used)), self.given

    def _reader(self, read: Reader, stored: Schema, used: tuple[int, ...]) -> PartitionReader:
        transform = None if self.transform is None else make_transform(None, self.transform, stored)
        threads = current_settings().task_cpus
        maps = None if self.maps is None else self.maps.runner(None, None, threads, used)
        return PartitionReader(
            read, stored, self.given, self.needed(used), transform, self.seed, maps
        )

    def _with_optional_labels(self, frame: DataFrame) -> Records:
        """If ``frame`` lacks the label columns, have the transform get None for them."""
        tree = self.stored.tree
        if self.transform is None or not isinstance(tree, tuple) or len(tree) != 2:
            return self
        features, labels = Schema(tree[:1]), Schema(tree[1:])
        count = len(features.specs)
        try:
            wanted = [(column, column) for column in self.columns[count:]]
            dataframe_columns.find(frame, "DataFrame", wanted, is_raw=True)
        except DataError:
            transform = without_labels(self.transform, labels.map(lambda _: None))
            return replace(self, stored=features, columns=self.columns[:count], transform=transform)
        return self

    def _resolve_columns(
        self, frame: DataFrame, used: tuple[int, ...]
    ) -> tuple[Schema, list[ResolvedColumn]]:
        """A transform gets all the columns. Without one, only the used columns need exist."""
        stored, columns, is_raw = Schema(self.stored.tree), self.columns, self.transform is not None
        if not is_raw:
            stored, columns = Schema([stored.specs[n] for n in used]), [columns[n] for n in used]
        wanted = [(column, spec.name) for column, spec in zip(columns, stored.specs, strict=True)]
        found = dataframe_columns.find(frame, "DataFrame", wanted, is_raw)
        for column, spec in zip(found, stored.specs, strict=True):
            column.require_fit(spec)
        return raw_schema(stored, frame, found) if is_raw else stored, found


def _good_blocks(split: CachedSplit, _: Schema) -> Partitions:
    return split.blocks().mapPartitions(blocks_in)
