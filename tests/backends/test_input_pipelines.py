"""Maps, bad records and sampling, on both kinds of session."""

import numpy as np
import pytest
import tensorflow as tf

from tests.data.test_maps import linear
from tfspark import KerasModel, TFDataset, TFPredictor, TFSparkWarning


def parse(line, label):
    return tf.stack(tf.io.decode_csv(line, [0.0] * 3)), label


def test_a_mixture_of_mapped_datasets_is_trained_on_and_scores_raw_rows(spark):
    frames = [
        spark.createDataFrame(rows, "line string, label float")
        for rows in ([("1,0,0", 3.0), ("broken", 0.0)], [("0,1,1", 1.0)])
    ]
    options = {"batch_size": 4, "max_bad_records": 1}
    parts = [TFDataset.from_dataframe(f, "line", "label", **options).map(parse) for f in frames]
    mixed = TFDataset.sample_from_datasets(parts, [3, 1], records=4)
    ours, theirs = linear(), linear()
    with pytest.warns(TFSparkWarning, match="left out 1 of 2"):
        KerasModel(ours).fit(mixed, num_workers=2, verbose=0)
    x = np.float32([[1, 0, 0]] * 3 + [[0, 1, 1]])
    theirs.train_on_batch(x, np.float32([3, 3, 3, 1]))
    (row,) = TFPredictor.from_keras(ours, mixed).predict(frames[1].drop("label")).collect()
    np.testing.assert_allclose(row.prediction, theirs(x)[3], rtol=1e-5)
