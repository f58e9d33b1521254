"""``TFDataset``: records in Spark, and the placeholders that stand for them in a graph."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from pyspark import RDD

from tfspark.arguments import whole
from tfspark.data.declare import flat_layout, nested_layout
from tfspark.data.plan import BatchPlan
from tfspark.data.spec import InputSpec, Layout
from tfspark.data.split import Split
from tfspark.data.spool import TRAINING, VALIDATION
from tfspark.errors import DataError
from tfspark.log import logger
from tfspark.spark import slots

_DEFAULT_BATCH_SIZE = 32
# Not a string, so that TensorFlow leaves this collection out of saved meta graphs.
_PLACEHOLDERS = ("tfspark", "placeholders")


class TFDataset:
    """Records held by Spark, to be fed to a TensorFlow graph. Make one with ``from_rdd``."""

    has_batch = True  # ``tensors`` always keeps the batch axis

    def __init__(
        self,
        layout: Layout,
        rdd: RDD,
        val_rdd: RDD | None,
        *,
        batch_size: int | None,
        batch_per_thread: int | None,
        hard_code_batch_size: bool,
        shuffle: bool,
        seed: int | None,
    ) -> None:
        self.batch_size = _size("batch_size", batch_size)
        self.batch_per_thread = _size("batch_per_thread", batch_per_thread)
        if self.batch_size > 0 and self.batch_per_thread > 0:
            raise ValueError("pass batch_size to train or batch_per_thread to predict, not both")
        if self.batch_size < 0 and self.batch_per_thread < 0:
            self.batch_size = _DEFAULT_BATCH_SIZE
        self.hard_code_batch_size = hard_code_batch_size
        self.shuffle = shuffle
        self.seed = secrets.randbits(63) if seed is None else whole("seed", seed)
        self.rdd = _require_rdd("rdd", rdd)
        self.val_rdd = None if val_rdd is None else _require_rdd("val_rdd", val_rdd)
        self._layout = layout
        self._splits = {TRAINING: Split(TRAINING, rdd, layout)}
        if val_rdd is not None:
            self._splits[VALIDATION] = Split(VALIDATION, val_rdd, layout)
        self._dealt: tuple[dict[str, BatchPlan], RDD] | None = None

    @classmethod
    def from_rdd(
        cls,
        rdd: RDD,
        names: Sequence[str] | None = None,
        shapes: Sequence[Sequence[int | None]] | None = None,
        types: Sequence[Any] | None = None,
        batch_size: int = -1,
        batch_per_thread: int = -1,
        hard_code_batch_size: bool = False,
        val_rdd: RDD | None = None,
        features: Any = None,
        labels: Any = None,
        memory_type: str = "DRAM",
        sequential_order: bool = False,
        shuffle: bool = True,
        *,
        seed: int | None = None,
    ) -> TFDataset:
        """Declare the inputs that each record of ``rdd`` holds. Nothing is computed yet.

        Args:
            rdd: Records, each a list, tuple, dict or Row with one value for each input.
            names: The inputs' names; by default ``features`` and ``labels``.
            shapes: Each input's shape in one record, without the batch axis. ``[]`` is a scalar,
                and ``None`` a length that varies and is padded with zeros.
            types: Each input's type; by default float32.
            batch_size: Records in one step, over all workers together; by default 32.
            batch_per_thread: Rows in one run of a dataset that is not for training.
            hard_code_batch_size: Give the placeholders a fixed leading size, ``batch_size``
                divided by the cluster's task slots.
            val_rdd: Validation records, laid out like those of ``rdd``.
            features: In place of ``names``, ``shapes`` and ``types``: ``(dtype, shape)``, or
                nested lists and dicts of those. Records are then ``(features, labels)``.
            labels: The same for the labels.
            memory_type: Accepted for TFPark's sake. Records are always mapped from local disk.
            sequential_order: True is the same as ``shuffle=False``.
            shuffle: Shuffle all records once, and reorder them every epoch.
            seed: Fixes the order, and the random ops in training. By default one is drawn.
        """
        if features is None and labels is not None:
            raise ValueError("labels= goes with features=; or use names=, shapes= and types=")
        return cls(
            flat_layout(names, shapes, types)
            if features is None
            else nested_layout(features, labels),
            rdd,
            val_rdd,
            batch_size=batch_size,
            batch_per_thread=batch_per_thread,
            hard_code_batch_size=hard_code_batch_size,
            shuffle=shuffle and not sequential_order,
            seed=seed,
        )

    @property
    def tensors(self) -> Any:
        """The inputs as placeholders of the default graph, each with a leading batch axis.

        They are a list, or ``(features, labels)`` in the structure that was declared.
        """
        if tf.executing_eagerly():
            tf.disable_eager_execution()
            logger.info("switched TensorFlow to graph mode, which dataset.tensors needs")
        graph = tf.get_default_graph()
        placeholders = placeholders_of(graph).get(self)
        if placeholders is None:
            rows = self._fixed_rows()
            with tf.name_scope(None), tf.control_dependencies(None):
                placeholders = {spec.name: _placeholder(spec, rows) for spec in self._layout.specs}
            graph.add_to_collection(_PLACEHOLDERS, (self, placeholders))
        return self._layout.map(lambda spec: placeholders[spec.name])

    @property
    def feature_tensors(self) -> Any:
        return self._part(0, "feature_tensors")

    @property
    def label_tensors(self) -> Any:
        return self._part(1, "label_tensors")

    @property
    def input_names(self) -> Any:
        """The inputs' names, in the structure of ``tensors``."""
        return self._layout.map(lambda spec: spec.name)

    @property
    def output_shapes(self) -> Any:
        """The placeholders' shapes, in the structure of ``tensors``."""
        rows = self._fixed_rows()
        return self._layout.map(lambda spec: [rows, *spec.shape])

    @property
    def tensor_structure(self) -> Any:
        """A ``tf.TensorSpec`` for each input of one record, in the structure of ``tensors``."""
        return self._layout.map(lambda spec: tf.TensorSpec(spec.shape, spec.dtype, spec.name))

    def get_num_partitions(self) -> int:
        return self.rdd.getNumPartitions()

    def __len__(self) -> int:
        """The number of training records. The first call evaluates the RDD."""
        return self._splits[TRAINING].count()

    def __bool__(self) -> bool:
        return True  # or ``if dataset:`` would start a Spark job

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._layout.specs)
        return f"<TFDataset {inputs}>"

    def _part(self, index: int, name: str) -> Any:
        if not isinstance(self._layout.tree, tuple):
            raise ValueError(f"{name} needs a dataset declared with features=; use .tensors")
        return (*self.tensors, None)[index]

    def _fixed_rows(self) -> int | None:
        if not self.hard_code_batch_size:
            return None
        if self.batch_per_thread > 0:
            return self.batch_per_thread
        return max(1, self.batch_size // slots.wait(self.rdd.context))

    def _count(self, split: str) -> int:
        records = self._splits[split].count()
        if not records:
            raise DataError(
                f"the {split} RDD has no records; check its source and any filter in front of it"
            )
        return records

    def _holding_out(self, fraction: float) -> TFDataset:
        """The same records, with about this share of them set aside for validation."""
        if self.val_rdd is not None:
            raise ValueError("the dataset has a val_rdd already; leave out that or val_split")
        # A fixed seed, so that a resumed run validates on records that it has never trained on.
        kept, held = self.rdd.randomSplit([1 - fraction, fraction], seed=0)
        return TFDataset(
            self._layout,
            kept,
            held,
            batch_size=self.batch_size,
            batch_per_thread=None,
            hard_code_batch_size=self.hard_code_batch_size,
            shuffle=self.shuffle,
            seed=self.seed,
        )

    def _deal(self, plans: dict[str, BatchPlan]) -> RDD:
        """One partition of pieces for each worker. Spark reuses the shuffle while we keep it."""
        if self._dealt is None or self._dealt[0] != plans:
            dealt = [self._splits[split].dealt(plan) for split, plan in plans.items()]
            pieces = dealt[0] if len(dealt) == 1 else self.rdd.context.union(dealt)
            self._dealt = plans, pieces.partitionBy(plans[TRAINING].workers, int)
        return self._dealt[1]

    def _forget_counts(self) -> None:
        self._dealt = None
        for split in self._splits.values():
            split.forget_count()


def placeholders_of(graph: tf.Graph) -> dict[TFDataset, dict[str, tf.Tensor]]:
    """The datasets that have placeholders in ``graph``, with those by input name."""
    return dict(graph.get_collection(_PLACEHOLDERS))


def _placeholder(spec: InputSpec, rows: int | None) -> tf.Tensor:
    op_name = re.sub(r"[^A-Za-z0-9_.\-]", "_", spec.name).lstrip("_-") or "input"
    return tf.placeholder(spec.dtype, [rows, *spec.shape], op_name)


def _size(name: str, value: int | None) -> int:
    return -1 if value is None or value == -1 else whole(name, value, least=1)


def _require_rdd(name: str, value: Any) -> RDD:
    if not isinstance(value, RDD):
        remedy = "pass its .rdd" if hasattr(type(value), "rdd") else "make one with sc.parallelize"
        raise TypeError(f"{name} must be an RDD, not a {type(value).__name__}; {remedy}")
    return value
