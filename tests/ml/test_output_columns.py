import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tfspark.ml import output_columns


def own_crossentropy(labels, logits):
    return keras.losses.binary_crossentropy(labels, logits, from_logits=True)


@pytest.mark.parametrize(
    ("task", "loss"), [("classification", "hinge"), ("auto", own_crossentropy)]
)
def test_outputs_that_may_be_no_probabilities_are_refused(graph, task, loss):
    scores = tf.constant([[-1.0], [0.25]])
    with pytest.raises(ValueError, match="probabilities or logits; end the model with"):
        output_columns.columns(task, loss, scores)
    columns = output_columns.columns(task, loss, tf.identity(tf.sigmoid(scores)))
    np.testing.assert_array_equal(tf.Session().run(columns[output_columns.PREDICTION]), [0, 1])
    output_columns.columns(task, "binary_crossentropy", scores)


@pytest.mark.parametrize("activation", [tf.identity, tf.nn.softmax])
def test_from_logits_gives_the_probabilities_that_keras_trains(graph, activation):
    logits, loss = [[1.0, 3.0, 0.0]], keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    columns = output_columns.columns("auto", loss, activation(tf.constant(logits)))
    found = tf.Session().run(columns[output_columns.PROBABILITY])
    np.testing.assert_allclose(found, np.exp(logits) / np.exp(logits).sum(), rtol=1e-6)
