"""pandas DataFrames and Series as the arrays of ``from_ndarrays``."""

import numpy as np
import pandas as pd
import pytest

from tests.data.reading import declared, read_back
from tfspark import DataError, TFDataset
from tfspark.data.blocks import BLOCK_BYTES
from tfspark.data.schema import STRING, FieldSpec, Schema
from tfspark.spark.sources.arrays import array_blocks

pytestmark = [
    pytest.mark.usefixtures("sc"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
MIXED = pd.DataFrame(
    {
        "id": pd.array([2**53 + 1, 2], "Int64"),
        "city": pd.Categorical(["Köln", "Oslo"]),
        "spend": [0.5, 1.5],
        "member": [True, False],
        "zip": pd.array(["00123", "9"], "string"),
        "clicks": [[1, 2], [3]],
    },
    index=[7, 3],
)


def test_mixed_columns_are_named_inputs_of_their_own_types():
    labels = pd.Series([1, 0])
    held = MIXED.iloc[::-1, ::-1], labels
    dataset = TFDataset.from_ndarrays((MIXED, labels), val_tensors=held)
    assert dataset.input_names[0] == list(MIXED)
    assert list(declared(dataset).values())[:6] == [
        *("int64 []", "string []", "float32 []", "bool []", "string []", "int64 [None]")
    ]
    first = [2**53 + 1, "Köln".encode(), 0.5, True, b"00123", [1, 2]]
    second = [2, b"Oslo", 1.5, False, b"9", [3]]
    assert read_back(dataset) == [(first, 1), (second, 0)]
    assert read_back(dataset, "validation") == [(second, 1), (first, 0)]


def test_a_frame_alone_is_features_also_through_a_transform():
    frame = MIXED[["spend", "city"]]
    assert TFDataset.from_ndarrays(frame).input_names == (["spend", "city"],)
    dataset = TFDataset.from_ndarrays(frame, transform=lambda row: row[0] + len(row[1]))
    assert read_back(dataset) == [(4.5,), (5.5,)]


def test_numbers_of_several_types_are_one_matrix():
    frame = pd.DataFrame({"n": pd.array([3, 4], "Int32"), "flag": [True, False], "x": [0.5, 1.5]})
    assert read_back(TFDataset.from_ndarrays(frame)) == [([3, 1, 0.5],), ([4, 0, 1.5],)]
    with pytest.raises(DataError, match="rounds 9007199254740993 in the column 'id'"):
        TFDataset.from_ndarrays(MIXED[["id", "spend"]])
    with pytest.raises(ValueError, match=r"validation columns .* are not the training columns"):
        TFDataset.from_ndarrays(frame, val_tensors=frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("column", "kind", "message"),
    [
        (["a", None], DataError, "'bad' holds a null in record 1"),
        (["a", np.nan], DataError, "'bad' holds a null in record 1"),
        (pd.array([None, 1], "Int64"), DataError, "'bad' holds a null in record 0"),
        (pd.to_datetime(["2020-01-01"] * 2), ValueError, "'bad' is datetime64.*convert it"),
        (["a", 2], DataError, "record 1 .*'bad'.*the int 2"),
    ],
)
def test_a_bad_column_is_named(column, kind, message):
    with pytest.raises(kind, match=message):
        TFDataset.from_ndarrays(MIXED.assign(bad=column))


def test_one_long_text_does_not_make_every_block_small():
    texts = np.array(["a"] * 500 + ["b" * BLOCK_BYTES] + ["c"] * 500, object)
    blocks = array_blocks(Schema([FieldSpec("text", (), STRING)]), [texts])
    assert [block.rows for block in blocks] == [500, 501]
