"""float32 never rounds an id in silence."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

from tests.data.reading import declared, read_back
from tfspark import DataError, TFDataset
from tfspark.data.blocks import BadRecord, to_blocks
from tfspark.data.schema import FieldSpec, Schema
from tfspark.dataset import with_doubles

ID = 2**24 + 1


@pytest.mark.parametrize(
    "value", [[ID, 0.5], (np.nan, -ID), [np.int64(ID), 0.5], [Decimal(ID), 0.5], [[0.5], [ID]]]
)
def test_an_integer_among_floats_is_refused(value):
    schema = Schema([FieldSpec("x", np.shape(value), "float32")])
    with pytest.raises(BadRecord, match=f"{ID}, which float32 cannot hold"):
        list(to_blocks(schema, [[value]]))


def test_floats_and_small_integers_are_accepted():
    (block,) = to_blocks(Schema([FieldSpec("x", (3,), "float32")]), [[[float(ID), ID - 1, 3]]])
    assert block.columns[0].values.tolist() == [ID - 1, ID - 1, 3]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"id": pd.array([ID, 1], "UInt32"), "x": np.float32([0.5, 1])}),
        pd.DataFrame({"id": [Decimal(ID), Decimal(1)], "x": [0.5, 1]}),
        np.array([[ID, 0.5]], object),
    ],
)
def test_a_table_that_would_round_its_ids_is_refused(sc, table):
    with pytest.raises(DataError, match=str(ID)):
        TFDataset.from_ndarrays(table)


def test_doubles_are_float32_but_can_be_had_exactly(spark):
    row = [float(ID), 0.1]
    for dataset in [
        TFDataset.from_ndarrays(np.array([row])),
        TFDataset.from_ndarrays(np.array([row]), transform=np.copy),
        TFDataset.from_rdd(spark.sparkContext.parallelize([row], 1)),
        TFDataset.from_dataframe(spark.createDataFrame([(row,)], ["x"]).coalesce(1), "x"),
        TFDataset.from_dataframe(spark.createDataFrame([(Vectors.dense(row),)], ["x"]), "x"),
    ]:
        assert read_back(with_doubles(dataset)) == [(row,)]
        assert read_back(dataset) == [(np.float32(row).tolist(),)]


def test_a_declared_type_is_kept(spark):
    frame = spark.createDataFrame([([0.1], [0.1])], ["x", "y"])
    dataset = TFDataset.from_dataframe(frame, "x", "y", types={"x": "float32"})
    assert declared(with_doubles(dataset)) == {"x": "float32 [1]", "y": "float64 [1]"}
