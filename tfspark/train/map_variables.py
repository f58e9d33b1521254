"""Refuses a change to a variable that a map reads, since the workers keep their first copy."""

from typing import Any

import numpy as np

from tfspark.compiler.model_spec import ModelSpec
from tfspark.errors import TrainingError
from tfspark.frontends.captures import CaptureStore
from tfspark.graph.maps.program import Maps
from tfspark.graph.maps.resources import Kind
from tfspark.spark.distributed_dataset import DistributedDataset


class MapVariables:
    """Holds their values as one ``optimize()`` begins."""

    def __init__(self, dataset: DistributedDataset, model: ModelSpec, store: Any) -> None:
        maps = (each.function for each in dataset.splits.values())
        captures = (own for each in maps if isinstance(each, Maps) for own in each.captures())
        self._values = {each: each.values()[0] for each in captures if each.kind == Kind.VARIABLE}
        read = {id(each.tensor) for each in self._values}
        is_eager = read and isinstance(store, CaptureStore)
        for name in (*model.trainable, *model.written) if is_eager else ():
            if id(store.original(name).handle) in read:
                raise TrainingError(
                    f"a map reads {name!r}, which training changes, but maps run ahead of the "
                    "step; move that computation into the model"
                )

    def require_unchanged(self) -> None:
        for capture, value in self._values.items():
            if not np.array_equal(capture.values()[0], value, equal_nan=value.dtype.kind == "f"):
                raise TrainingError(
                    "a callback changed a variable that a map reads, but the workers keep the "
                    "value that they have; change it between two calls of optimize or fit"
                )
