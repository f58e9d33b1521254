"""Finds the record behind a loss that is not finite. Spark's tasks load this without TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfspark.adapt.inputs import Input
from tfspark.data.blocks import Block
from tfspark.data.schema import Split
from tfspark.errors import DataError
from tfspark.spark.aggregation import Statistic, aggregate
from tfspark.spark.distributed_dataset import DistributedDataset


@dataclass(frozen=True)
class _Finite(Statistic[np.ndarray]):
    """Keeps no state. It only raises at the first record with NaN or infinity in these inputs."""

    inputs: Sequence[Input]

    def of(self, block: Block) -> np.ndarray:
        for each in self.inputs:
            each.numbers(block, harm="")
        return np.empty(0)

    def merge(self, states: Sequence[np.ndarray]) -> np.ndarray:
        return states[0]


def describe_non_finite(dataset: DistributedDataset, numbers: Sequence[int]) -> str:
    """Name the first training record that has NaN or infinity in the inputs of these numbers."""
    specs, inputs = dataset.schema.specs, []
    for number in numbers:
        whole = Input(specs[number], number)
        inputs += whole.columns() or [whole]
    try:
        aggregate(dataset.splits[Split.TRAINING], dataset.schema, [_Finite(inputs)], "finding NaN")
    except DataError as error:
        return str(error)
    return f"the transform gave NaN or infinity for {specs[numbers[0]].name!r}; correct it"
