"""The click model with strings as ids, whose 26 vocabularies are adapted first."""

import clicks
import pyarrow as pa
from clicks import BATCH, FEATURES, TABLE_ROWS, keras_model, torch_batches, torch_model

__all__ = ["BATCH", "FEATURES", "TABLE_ROWS", "keras_model", "torch_batches", "torch_model"]

RECORDS, ADAPTED = 102_400, clicks.IDS
CONTENDERS, PARTS = clicks.CONTENDERS, ("reading", "adapting")
NAMES = pa.array(f"{number * 2654435761 % 2**32:08x}" for number in range(TABLE_ROWS))


def columns(random, count):
    table = clicks.columns(random, count)
    return table | {name: NAMES.take(table[name]) for name in ADAPTED}
