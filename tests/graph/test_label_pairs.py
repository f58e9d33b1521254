"""Which label each of several outputs is judged against."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tfspark import MAE, TFDataset, TFPredictor
from tfspark.frontends.validation import eval_spec

pytestmark = pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")


def test_val_labels_follow_the_keys_of_val_outputs(graph):
    price, age, x, y = (
        tf.placeholder(tf.float32, [None], name) for name in ("price", "age", *"xy")
    )

    def labels_for(outputs, labels):
        return eval_spec(graph, None, outputs, labels, MAE(), None).labels

    assert labels_for({"price": x, "age": y}, [price, age]) == [age, price]
    assert labels_for({"price": x, "age": y}, {"price": price, "age": age}) == [age, price]
    assert labels_for([x, y], [price, age]) == [price, age]
    with pytest.raises(ValueError, match=r"\['price', 'age'\] feeds which of \['a', 'b'\]"):
        labels_for({"b": x, "a": y}, [price, age])


def test_evaluate_pairs_a_dict_of_outputs_with_the_columns_of_their_names(sc, graph):
    x = np.arange(6, dtype=np.float32)
    dataset = TFDataset.from_ndarrays({"x": x, "price": 100 * x + 1, "age": x + 2})
    fed = tf.placeholder(tf.float32, [None], "x")
    with tf.Session() as session:
        predictor = TFPredictor(session, {"price": 100 * fed, "age": fed + 0}, fed)
        assert predictor.evaluate(dataset, MAE()) == pytest.approx({"MAE_0": 2, "MAE_1": 1})
